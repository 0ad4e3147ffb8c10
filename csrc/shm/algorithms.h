// The collective operations, as steps over slots. In each step a rank reads what every rank wrote
// in the step before, and writes to its own slot. Ranks are in lockstep between steps.
#pragma once

#include <memory>

#include "engine/announcement.h"

namespace roundel {

// One slot for each part of the match.
using Inboxes = std::vector<const char*>;

class Algorithm {
 public:
  virtual ~Algorithm() = default;
  virtual void run_step(size_t step, const Inboxes& inboxes, char* outbox) = 0;

  size_t step_count = 0;  // The same on every rank.
};

// What an algorithm is planned from. `me` is this rank's index among the parts.
struct Exchange {
  const Request& request;
  const Match& match;
  size_t me;
  size_t slot_bytes;

  size_t size() const { return match.parts.size(); }
};

// Up to this many bytes on all ranks together, an allreduce, allgather or broadcast takes two
// steps, and the first does nothing but stage the Stream of the inputs.
constexpr size_t kDirectBytes = 64 << 10;

std::unique_ptr<Algorithm> plan(const Exchange& exchange);
std::unique_ptr<Algorithm> plan_adasum(const Exchange& exchange);

}  // namespace roundel
