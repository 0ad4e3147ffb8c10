// The collective operations, as steps over slots. In each step a rank reads what every rank wrote
// in the step before, and writes to its own slot. Ranks are in lockstep between steps.
#pragma once

#include <memory>

#include "engine/announcement.h"
#include "shm/stream.h"
#include "shm/uncached.h"

namespace roundel {

// One slot for each part of the match.
using Inboxes = SmallVector<const char*, 4>;

class Algorithm {
 public:
  virtual ~Algorithm() = default;
  virtual void run_step(size_t step, const Inboxes& inboxes, char* outbox) = 0;

  size_t step_count = 0;  // The same on every rank.
};

// Streams that go straight from sender to reader: a window is staged in one step and read in the
// next.
struct Routing {
  size_t me, size, slot_bytes;
  bool one_stream_each;           // Or one stream that all ranks read.
  std::vector<Stream> sent = {};  // May end early.
  size_t longest = 0;  // The same on all ranks, and no less than any rank's longest stream.
  double factor = 1;   // For what is sent.
  bool is_crowded = false;
  CacheTrial* cache_trial = nullptr;  // Without one, nothing is written past the cache.
};

struct Reduction {
  ReduceOp op;
  double factor;
  SmallVector<size_t, 4> senders;  // In the order in which they are added.
};

// Reduces the same place of the senders' inboxes.
class Reducer {
 public:
  explicit Reducer(Reduction reduction)
      : reduction_(std::move(reduction)), operands_(reduction_.senders.size()) {}

  void reduce(const Inboxes& inboxes, size_t chunk_at, const Stream::Piece& piece, char* out) {
    for (size_t i = 0; i < operands_.size(); ++i) {
      operands_[i] = inboxes[reduction_.senders[i]] + chunk_at + piece.at;
    }
    kernels_.reduce(piece.buffer->dtype, reduction_.op, operands_.data(), operands_.size(), out,
                    piece.count(), reduction_.factor);
  }

  // Also fills `slot`, one of two inboxes, from `refill`. False if it has no loop for that.
  bool reduce_and_refill(const Inboxes& inboxes, const Stream::Piece& result, char* slot,
                         const Stream::Piece& refill) const {
    const bool adds = reduction_.op == ReduceOp::kSum || reduction_.op == ReduceOp::kAverage;
    const DType dtype = result.buffer->dtype;
    const auto loop = dtype == DType::kFloat32    ? kernels_.add_and_refill
                      : dtype == DType::kBFloat16 ? kernels_.add_pairs_and_refill
                                                  : nullptr;
    constexpr size_t kWord = sizeof(uint32_t);
    if (!adds || !loop || result.bytes != refill.bytes || result.bytes % kWord != 0) return false;
    loop(inboxes[0], inboxes[1], result.memory(), result.bytes / kWord, reduction_.factor, slot,
         refill.memory());
    return true;
  }

 private:
  const Kernels& kernels_ = best_kernels();
  const Reduction reduction_;
  Inboxes operands_;
};

inline size_t chunk_bytes(size_t slot_bytes, size_t chunks) {
  return slot_bytes / chunks / Stream::kWindowUnit * Stream::kWindowUnit;
}

// `received` has a stream for each sender, and may end early.
std::unique_ptr<Algorithm> plan_copy(Routing routing, std::vector<Stream> received);
std::unique_ptr<Algorithm> plan_reduce(Routing routing, Reduction reduction, Stream results);

// What multiplies the reduced values.
double final_factor(const Request& request, const Match& match);
// Whether a broadcast's root must leave its outputs alone: they are its inputs, maybe read-only.
bool is_in_place(const Request& request);

// What a whole operation is planned from. Each part is of one rank, and `me` is this rank's.
struct Exchange {
  const Request& request;
  const Match& match;
  size_t me;
  size_t slot_bytes;
  bool is_crowded;
  CacheTrial& cache_trial;

  size_t size() const { return match.parts.size(); }
};

Reduction reduction_of(const Exchange& exchange);

// Up to this many bytes on all ranks together, an allreduce, allgather or broadcast takes two
// steps, and the first does nothing but stage the Stream of the inputs.
constexpr size_t kDirectBytes = 64 << 10;

std::unique_ptr<Algorithm> plan(const Exchange& exchange);

}  // namespace roundel
