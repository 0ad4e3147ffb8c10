// The matched operations that a rank has yet to run, in the order that every rank follows.
//
// A network or a device is slow to start on each operation, so allreduces that wait together are
// fused. All ranks must fuse the same ones, however far each has read. So such operations wait for
// a seal, which has its own place in the order, and only those of one batch are fused.
#pragma once

#include <deque>

#include "engine/transport.h"

namespace roundel {

class Schedule {
 public:
  struct Job {
    std::shared_ptr<Operation> operation;
    Match match;
    uint64_t batch = 0;  // The number of seals before it.
    bool needs_seal = false;
    bool fuses_with_previous = false;
    bool is_patient = false;
  };

  // Whether the match's bytes may leave shared memory. Then members that have joined take part.
  static bool leaves_shared_memory(const Match& match);

  // For every match. `operation` is null if this rank takes no part.
  void add(Match&& match, std::shared_ptr<Operation> operation, bool is_patient = false);
  void seal(size_t fusion_bytes);

  bool empty() const { return jobs_.empty(); }
  bool awaits_seal() const { return !empty() && front().needs_seal && front().batch == seals_; }
  bool is_ready() const { return !empty() && !awaits_seal(); }
  bool is_patient() const { return impatient_jobs_ == 0; }
  uint64_t batches_finished() const { return empty() ? seals_ : front().batch; }

  const Job& front() const { return jobs_.front(); }
  // The first job, and those that are fused with it. They stay in place until they are popped.
  std::vector<const Job*> next() const;
  void pop();

 private:
  std::deque<Job> jobs_;
  uint64_t seals_ = 0;
  size_t impatient_jobs_ = 0;
  std::optional<Signature> fusable_;  // The last match, whoever it was for, if more may join it.
};

// Several allreduces as one.
struct Fusion {
  explicit Fusion(const std::vector<const Schedule::Job*>& jobs);

  Request request;
  Match match;
};

}  // namespace roundel
