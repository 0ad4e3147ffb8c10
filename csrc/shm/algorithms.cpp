#include "shm/algorithms.h"

#include <numeric>
#include <utility>

#include "engine/clock.h"
#include "shm/adasum.h"
#include "shm/splits.h"
#include "shm/trade.h"

namespace roundel {
namespace {

constexpr size_t kChunkUnit = Stream::kWindowUnit;

// With one stream for each rank, each goes through that rank's chunk of the slot.
class Direct : public Algorithm {
 public:
  void run_step(size_t step, const Inboxes& inboxes, char* outbox) final {
    for (size_t i = 0; i < routing_.sent.size() && step + 1 < step_count; ++i) {
      stage(routing_.sent[i], step, outbox + i * width_);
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
  void stage(const Stream& stream, size_t window, char* chunk) {
    CacheTrial* const trial = routing_.factor == 1 ? routing_.cache_trial : nullptr;
    const auto piece = trial ? stream.plain_window(window, width_) : std::nullopt;
    const int64_t last_ns = std::exchange(staged_ns_, 0);
    if (piece && piece->bytes == width_) {
      staged_ns_ = now_ns();
      // In the first step nobody reads.
      if (last_ns && window > 1) trial->note(staged_ns_ - last_ns);
      if (trial->bypasses()) return write_past_cache(chunk, piece->memory(), width_);
    }
    stream.stage(window, width_, chunk, routing_.factor);
  }

  const Routing routing_;
  int64_t staged_ns_ = 0;  // When the last window began, if it was one for the trial.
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

std::unique_ptr<Algorithm> plan_streams(const Exchange& exchange) {
  const Request& request = exchange.request;
  const Kind kind = request.kind;
  Routing routing{exchange.me, exchange.size(), exchange.slot_bytes,
                  kind == Kind::kReducescatter || kind == Kind::kAlltoall};
  routing.factor = request.prescale;
  routing.is_crowded = exchange.is_crowded;
  std::vector<Stream> received;
  if (kind == Kind::kBroadcast) {
    const size_t root = exchange.match.index_of(request.root);
    received.resize(root + 1);
    if (root != exchange.me || !is_in_place(request)) received[root] = Stream(request.outputs);
    if (root == exchange.me) routing.sent.emplace_back(request.inputs);
    routing.longest = Stream(request.inputs).bytes();
    if (!exchange.is_crowded) routing.cache_trial = &exchange.cache_trial;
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
  const bool is_large_pair = exchange.size() == 2 && 2 * routing.longest > kDirectBytes;
  const bool trades = routing.one_stream_each || (is_large_pair && kind != Kind::kBroadcast);
  if (!reduces(kind)) {
    return (trades ? plan_traded_copy : plan_copy)(std::move(routing), std::move(received));
  }
  return (trades ? plan_traded_reduce : plan_reduce)(std::move(routing), reduction_of(exchange),
                                                     Stream(request.outputs));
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
                        inputs_.window_count(size_ * kChunkUnit) * kChunkUnit)),
        chunks_(size_) {
    step_count = inputs_.window_count(size_ * width_) + 2;
  }

  void run_step(size_t step, const Inboxes& inboxes, char* outbox) override {
    const size_t result_at = size_ * width_;
    for (size_t owner = 0; owner < size_; ++owner) {
      if (owner == me_) continue;
      inputs_.stage(step * size_ + owner, width_, outbox + owner * width_, prescale_);
    }
    if (step >= 1) {
      const size_t window = (step - 1) * size_ + me_;
      for (size_t rank = 0; rank < size_; ++rank) chunks_[rank] = inboxes[rank] + me_ * width_;
      chunks_[me_] = inputs_.view(window, width_, outbox + me_ * width_, prescale_);
      inputs_.visit_window(window, width_, [&](const Stream::Piece& piece) {
        reducer_.reduce(chunks_, 0, piece, outbox + result_at + piece.at);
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
  Inboxes chunks_;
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

Reduction reduction_of(const Exchange& exchange) {
  decltype(Reduction::senders) everyone(exchange.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  return {exchange.request.op, final_factor(exchange.request, exchange.match), std::move(everyone)};
}

bool is_in_place(const Request& request) {
  return std::equal(request.inputs.begin(), request.inputs.end(), request.outputs.begin(),
                    [](const Buffer& a, const Buffer& b) { return a.data == b.data; });
}

std::unique_ptr<Algorithm> plan(const Exchange& exchange) {
  const Request& request = exchange.request;
  if (request.op == ReduceOp::kAdasum) return plan_adasum(exchange);
  if (request.kind == Kind::kAllreduce && exchange.size() > 2 &&
      Stream(request.inputs).bytes() * exchange.size() > kDirectBytes) {
    return std::make_unique<SplitAllreduce>(exchange);
  }
  return plan_streams(exchange);
}

}  // namespace roundel
