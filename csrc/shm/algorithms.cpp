#include "shm/algorithms.h"

#include "engine/outputs.h"
#include "shm/stream.h"

namespace roundel {
namespace {

// A multiple of every element size, and a cache line.
constexpr size_t kChunkUnit = 64;

size_t chunk_bytes(size_t slot_bytes, size_t chunks) {
  return slot_bytes / chunks / kChunkUnit * kChunkUnit;
}

double final_factor(const Exchange& exchange) {
  const bool averages = exchange.request.op == ReduceOp::kAverage;
  return exchange.request.postscale / (averages ? exchange.match.members->size() : 1);
}

// Reduces the same place of every inbox, in rank order.
class Reducer {
 public:
  explicit Reducer(const Exchange& exchange)
      : op_(exchange.request.op), factor_(final_factor(exchange)), operands_(exchange.size()) {}

  void reduce(const Inboxes& inboxes, size_t chunk_at, const Stream::Piece& piece, char* out) {
    for (size_t i = 0; i < inboxes.size(); ++i) operands_[i] = inboxes[i] + chunk_at + piece.at;
    best_kernels().reduce(piece.buffer->dtype, op_, operands_.data(), operands_.size(), out,
                          piece.count(), factor_);
  }

 private:
  const ReduceOp op_;
  const double factor_;
  std::vector<const char*> operands_;
};

// Streams go straight from sender to reader: a window is staged in one step and read in the next.
// A rank sends one stream to all, or one to each rank through that rank's chunk of the slot.
class Direct : public Algorithm {
 public:
  void run_step(size_t step, const Inboxes& inboxes, char* outbox) final {
    for (size_t i = 0; i < sent_.size() && step + 1 < step_count; ++i) {
      sent_[i].stage(step, width_, outbox + i * width_, prescale_);
    }
    if (step > 0) receive(step - 1, inboxes);
  }

 protected:
  Direct(const Exchange& exchange, bool one_stream_each)
      : width_(chunk_bytes(exchange.slot_bytes, one_stream_each ? exchange.size() : 1)),
        my_chunk_at_(one_stream_each ? exchange.me * width_ : 0),
        prescale_(exchange.request.prescale) {}

  virtual void receive(size_t window, const Inboxes& inboxes) = 0;

  // Every rank must call this with the longest stream of any rank.
  void make_time_for(size_t bytes) {
    step_count = std::max(step_count, (bytes + width_ - 1) / width_ + 1);
  }

  const size_t width_, my_chunk_at_;
  std::vector<Stream> sent_;

 private:
  const double prescale_;
};

// Reducescatter, and the allreduce of few bytes.
class DirectReduce : public Direct {
 public:
  explicit DirectReduce(const Exchange& exchange)
      : Direct(exchange, exchange.request.kind == Kind::kReducescatter),
        reducer_(exchange),
        results_(exchange.request.outputs) {
    const Request& request = exchange.request;
    if (request.kind == Kind::kAllreduce) {
      sent_.emplace_back(request.inputs);
    } else {
      for (size_t member = 0; member < exchange.size(); ++member) {
        Stream& stream = sent_.emplace_back();
        for (const Buffer& input : request.inputs) {
          RowRange rows = share_of(input.rows(), member, exchange.size());
          stream.append_rows(input, rows.first, rows.count);
        }
      }
    }
    for (const Stream& stream : sent_) make_time_for(stream.bytes());
  }

 private:
  void receive(size_t window, const Inboxes& inboxes) override {
    results_.produce(window, width_, [&](const Stream::Piece& piece, char* out) {
      reducer_.reduce(inboxes, my_chunk_at_, piece, out);
    });
  }

  Reducer reducer_;
  Stream results_;
};

// Broadcast, allgather and alltoall.
class DirectCopy : public Direct {
 public:
  explicit DirectCopy(const Exchange& exchange)
      : Direct(exchange, exchange.request.kind == Kind::kAlltoall), received_(exchange.size()) {
    if (exchange.request.kind == Kind::kBroadcast) {
      plan_broadcast(exchange);
    } else if (exchange.request.kind == Kind::kAlltoall) {
      plan_alltoall(exchange);
    } else {
      plan_allgather(exchange);
    }
  }

 private:
  void plan_broadcast(const Exchange& exchange) {
    const Request& request = exchange.request;
    const size_t root = exchange.match.index_of(request.root);
    Stream outputs(request.outputs);
    make_time_for(outputs.bytes());
    if (root == exchange.me) {
      sent_.emplace_back(request.inputs);
      auto is_same = [](const Buffer& a, const Buffer& b) { return a.data == b.data; };
      // The root's input may be read-only, and then an in-place broadcast must leave it alone.
      if (std::equal(request.inputs.begin(), request.inputs.end(), request.outputs.begin(),
                     is_same)) {
        return;
      }
    }
    received_[root] = std::move(outputs);
  }

  void plan_allgather(const Exchange& exchange) {
    const std::vector<Buffer>& outputs = exchange.request.outputs;
    sent_.emplace_back(exchange.request.inputs);
    std::vector<int64_t> rows_before(outputs.size());
    for (size_t sender = 0; sender < exchange.size(); ++sender) {
      for (size_t tensor = 0; tensor < outputs.size(); ++tensor) {
        int64_t rows = exchange.match.parts[sender].tensors[tensor].rows();
        received_[sender].append_rows(outputs[tensor], rows_before[tensor], rows);
        rows_before[tensor] += rows;
      }
      make_time_for(received_[sender].bytes());
    }
  }

  void plan_alltoall(const Exchange& exchange) {
    const Buffer &input = exchange.request.inputs[0], &output = exchange.request.outputs[0];
    const std::vector<Announcement>& parts = exchange.match.parts;
    int64_t rows_sent = 0, rows_received = 0;
    for (size_t peer = 0; peer < exchange.size(); ++peer) {
      const int64_t to_peer = parts[exchange.me].numbers[peer];
      const int64_t from_peer = parts[peer].numbers[exchange.me];
      sent_.emplace_back().append_rows(input, rows_sent, to_peer);
      received_[peer].append_rows(output, rows_received, from_peer);
      rows_sent += to_peer;
      rows_received += from_peer;
      const std::vector<int64_t>& splits = parts[peer].numbers;
      make_time_for(*std::max_element(splits.begin(), splits.end()) * input.row_bytes());
    }
  }

  void receive(size_t window, const Inboxes& inboxes) override {
    for (size_t sender = 0; sender < inboxes.size(); ++sender) {
      received_[sender].unstage(window, width_, inboxes[sender] + my_chunk_at_);
    }
  }

  std::vector<Stream> received_;  // By sender.
};

// An allreduce in which each rank reduces one chunk in N and shares the result, so that the work of
// a rank doesn't grow with N. Three rounds are under way in each step: one is staged, one is
// reduced into the last chunk of the slot, and one is collected.
class SplitAllreduce : public Algorithm {
 public:
  explicit SplitAllreduce(const Exchange& exchange)
      : me_(exchange.me),
        size_(exchange.size()),
        prescale_(exchange.request.prescale),
        reducer_(exchange),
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
        factor_(final_factor(exchange)),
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

std::unique_ptr<Algorithm> plan(const Exchange& exchange) {
  const Request& request = exchange.request;
  if (!reduces(request.kind)) return std::make_unique<DirectCopy>(exchange);
  if (request.op == ReduceOp::kAdasum) return plan_adasum(exchange);
  if (request.kind == Kind::kAllreduce && exchange.size() > 1 &&
      Stream(request.inputs).bytes() * exchange.size() > kDirectBytes) {
    if (exchange.size() == 2) return std::make_unique<PairAllreduce>(exchange);
    return std::make_unique<SplitAllreduce>(exchange);
  }
  return std::make_unique<DirectReduce>(exchange);
}

}  // namespace roundel
