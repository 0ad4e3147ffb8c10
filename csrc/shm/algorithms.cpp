#include "shm/algorithms.h"

#include <numeric>

#include "shm/adasum.h"
#include "shm/splits.h"

namespace roundel {
namespace {

constexpr size_t kChunkUnit = Stream::kWindowUnit;

size_t chunk_bytes(size_t slot_bytes, size_t chunks) {
  return slot_bytes / chunks / kChunkUnit * kChunkUnit;
}

Reduction reduction_of(const Exchange& exchange) {
  std::vector<size_t> everyone(exchange.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  return {exchange.request.op, final_factor(exchange.request, exchange.match), std::move(everyone)};
}

// Reduces the same place of the senders' inboxes.
class Reducer {
 public:
  explicit Reducer(Reduction reduction)
      : reduction_(std::move(reduction)), operands_(reduction_.senders.size()) {}

  void reduce(const Inboxes& inboxes, size_t chunk_at, const Stream::Piece& piece, char* out) {
    for (size_t i = 0; i < operands_.size(); ++i) {
      operands_[i] = inboxes[reduction_.senders[i]] + chunk_at + piece.at;
    }
    best_kernels().reduce(piece.buffer->dtype, reduction_.op, operands_.data(), operands_.size(),
                          out, piece.count(), reduction_.factor);
  }

 private:
  const Reduction reduction_;
  std::vector<const char*> operands_;
};

// With one stream for each rank, each goes through that rank's chunk of the slot.
class Direct : public Algorithm {
 public:
  void run_step(size_t step, const Inboxes& inboxes, char* outbox) final {
    for (size_t i = 0; i < routing_.sent.size() && step + 1 < step_count; ++i) {
      routing_.sent[i].stage(step, width_, outbox + i * width_, routing_.factor);
    }
    if (step > 0) receive(step - 1, inboxes);
  }

 protected:
  explicit Direct(Routing routing)
      : width_(chunk_bytes(routing.slot_bytes, routing.one_stream_each ? routing.size : 1)),
        my_chunk_at_(routing.one_stream_each ? routing.me * width_ : 0),
        routing_(std::move(routing)) {
    step_count = (routing_.longest + width_ - 1) / width_ + 1;
  }

  virtual void receive(size_t window, const Inboxes& inboxes) = 0;

  const size_t width_, my_chunk_at_;

 private:
  const Routing routing_;
};

class DirectReduce : public Direct {
 public:
  DirectReduce(Routing routing, Reduction reduction, Stream results)
      : Direct(std::move(routing)), reducer_(std::move(reduction)), results_(std::move(results)) {}

 private:
  void receive(size_t window, const Inboxes& inboxes) override {
    results_.produce(window, width_, [&](const Stream::Piece& piece, char* out) {
      reducer_.reduce(inboxes, my_chunk_at_, piece, out);
    });
  }

  Reducer reducer_;
  Stream results_;
};

class DirectCopy : public Direct {
 public:
  DirectCopy(Routing routing, std::vector<Stream> received)
      : Direct(std::move(routing)), received_(std::move(received)) {}

 private:
  void receive(size_t window, const Inboxes& inboxes) override {
    for (size_t sender = 0; sender < received_.size(); ++sender) {
      received_[sender].unstage(window, width_, inboxes[sender] + my_chunk_at_);
    }
  }

  const std::vector<Stream> received_;
};

std::unique_ptr<Algorithm> plan_direct(const Exchange& exchange) {
  const Request& request = exchange.request;
  const Kind kind = request.kind;
  Routing routing{exchange.me, exchange.size(), exchange.slot_bytes,
                  kind == Kind::kReducescatter || kind == Kind::kAlltoall};
  routing.factor = request.prescale;
  std::vector<Stream> received;
  if (kind == Kind::kBroadcast) {
    const size_t root = exchange.match.index_of(request.root);
    received.resize(root + 1);
    if (root != exchange.me || !is_in_place(request)) received[root] = Stream(request.outputs);
    if (root == exchange.me) routing.sent.emplace_back(request.inputs);
    routing.longest = Stream(request.inputs).bytes();
  } else if (kind == Kind::kAlltoall) {
    std::vector<int64_t> rows_from;
    for (const Announcement& part : exchange.match.parts) {
      rows_from.push_back(part.numbers[exchange.me]);
      const size_t most_rows = *std::max_element(part.numbers.begin(), part.numbers.end());
      routing.longest = std::max(routing.longest, most_rows * request.inputs[0].row_bytes());
    }
    routing.sent = split_rows(request.inputs[0], exchange.match.parts[exchange.me].numbers);
    received = split_rows(request.outputs[0], rows_from);
  } else if (kind == Kind::kReducescatter) {
    routing.sent = split_shares(request.inputs, exchange.size());
  } else {
    routing.sent.emplace_back(request.inputs);
  }
  if (gathers(kind)) {
    std::vector<const Announcement*> senders;
    for (const Announcement& part : exchange.match.parts) senders.push_back(&part);
    received = split_gathered(request.outputs, senders);
  }
  for (const Stream& stream : reduces(kind) ? routing.sent : received) {
    routing.longest = std::max(routing.longest, stream.bytes());
  }
  if (!reduces(kind)) return plan_copy(std::move(routing), std::move(received));
  return plan_reduce(std::move(routing), reduction_of(exchange), Stream(request.outputs));
}

// An allreduce in which each rank reduces one chunk in N and shares the result, so that the work of
// a rank doesn't grow with N. Three rounds are under way in each step: one is staged, one is
// reduced into the last chunk of the slot, and one is collected.
class SplitAllreduce : public Algorithm {
 public:
  explicit SplitAllreduce(const Exchange& exchange)
      : me_(exchange.me),
        size_(exchange.size()),
        prescale_(exchange.request.prescale),
        reducer_(reduction_of(exchange)),
        inputs_(exchange.request.inputs),
        outputs_(exchange.request.outputs),
        width_(std::min(chunk_bytes(exchange.slot_bytes, size_ + 1),
                        inputs_.window_count(size_ * kChunkUnit) * kChunkUnit)) {
    step_count = inputs_.window_count(size_ * width_) + 2;
  }

  void run_step(size_t step, const Inboxes& inboxes, char* outbox) override {
    const size_t result_at = size_ * width_;
    inputs_.stage(step, size_ * width_, outbox, prescale_);
    if (step >= 1) {
      inputs_.visit_window((step - 1) * size_ + me_, width_, [&](const Stream::Piece& piece) {
        reducer_.reduce(inboxes, me_ * width_, piece, outbox + result_at + piece.at);
      });
    }
    for (size_t owner = 0; step >= 2 && owner < size_; ++owner) {
      outputs_.unstage((step - 2) * size_ + owner, width_, inboxes[owner] + result_at);
    }
  }

 private:
  const size_t me_, size_;
  const double prescale_;
  Reducer reducer_;
  const Stream inputs_, outputs_;
  const size_t width_;
};

// The allreduce of two ranks. They trade two slots back and forth: each reads a block that the
// other has left, and overwrites it at once. A cache line then changes cores once per use, not
// twice.
class PairAllreduce : public Algorithm {
 public:
  explicit PairAllreduce(const Exchange& exchange)
      : request_(exchange.request),
        me_(exchange.me),
        blocks_per_slot_(exchange.slot_bytes / kBlockBytes),
        factor_(final_factor(exchange.request, exchange.match)),
        inputs_(request_.inputs),
        outputs_(request_.outputs),
        block_count_(inputs_.window_count(kBlockBytes)),
        reads_inputs_(request_.prescale == 1 &&
                      std::all_of(request_.inputs.begin(), request_.inputs.end(), is_plain)) {
    step_count = inputs_.window_count(blocks_per_slot_ * kBlockBytes) + 1;
  }

  void run_step(size_t step, const Inboxes& inboxes, char* outbox) override {
    // The peer has finished with its first slot once it has taken step 0, and now lends it.
    if (step < 2) slots_[step] = step == 0 ? outbox : const_cast<char*>(inboxes[1 - me_]);
    for (size_t i = 0; i < blocks_per_slot_; ++i) {
      const size_t next = step * blocks_per_slot_ + i;
      char* block = slots_[step % 2] + i * kBlockBytes;
      if (step > 0 && next - blocks_per_slot_ < block_count_)
        reduce(next - blocks_per_slot_, block);
      if (next < block_count_) inputs_.stage(next, kBlockBytes, block, request_.prescale);
    }
  }

 private:
  // Small enough to stay in the first-level cache between the read and the write.
  static constexpr size_t kBlockBytes = 8192;

  void reduce(size_t block, const char* theirs) {
    if (!reads_inputs_) inputs_.stage(block, kBlockBytes, mine_, request_.prescale);
    outputs_.produce(block, kBlockBytes, [&](const Stream::Piece& piece, char* out) {
      const Buffer& input = request_.inputs[piece.buffer - request_.outputs.data()];
      const char* operands[2];
      operands[me_] = reads_inputs_ ? input.data + piece.from : mine_ + piece.at;
      operands[1 - me_] = theirs + piece.at;
      best_kernels().reduce(input.dtype, request_.op, operands, 2, out, piece.count(), factor_);
    });
  }

  const Request& request_;
  const size_t me_, blocks_per_slot_;
  const double factor_;
  Stream inputs_, outputs_;
  const size_t block_count_;
  const bool reads_inputs_;
  char* slots_[2] = {};
  alignas(kChunkUnit) char mine_[kBlockBytes];
};

}  // namespace

std::unique_ptr<Algorithm> plan_copy(Routing routing, std::vector<Stream> received) {
  return std::make_unique<DirectCopy>(std::move(routing), std::move(received));
}

std::unique_ptr<Algorithm> plan_reduce(Routing routing, Reduction reduction, Stream results) {
  return std::make_unique<DirectReduce>(std::move(routing), std::move(reduction),
                                        std::move(results));
}

double final_factor(const Request& request, const Match& match) {
  return request.postscale / (request.op == ReduceOp::kAverage ? match.members->size() : 1);
}

bool is_in_place(const Request& request) {
  return std::equal(request.inputs.begin(), request.inputs.end(), request.outputs.begin(),
                    [](const Buffer& a, const Buffer& b) { return a.data == b.data; });
}

std::unique_ptr<Algorithm> plan(const Exchange& exchange) {
  const Request& request = exchange.request;
  if (request.op == ReduceOp::kAdasum) return plan_adasum(exchange);
  if (request.kind == Kind::kAllreduce && exchange.size() > 1 &&
      Stream(request.inputs).bytes() * exchange.size() > kDirectBytes) {
    if (exchange.size() == 2) return std::make_unique<PairAllreduce>(exchange);
    return std::make_unique<SplitAllreduce>(exchange);
  }
  return plan_direct(exchange);
}

}  // namespace roundel
