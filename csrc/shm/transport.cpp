#include "shm/transport.h"

#include "shm/algorithms.h"
#include "shm/stream.h"

namespace roundel {
namespace {

// Beyond this, the log's small cells cost more than a step through the slots.
constexpr size_t kLargestPayloadBytes = 1024;

// A barrier in two halves, between steps. It counts per pair of ranks, so that transfers of
// different process sets can follow each other without involving anyone else.
class Lockstep {
 public:
  Lockstep(const Segment& segment, int rank) : segment_(segment), rank_(rank) {}

  // Whether the peers of this rank's last step have finished theirs. Then what they wrote can be
  // read, and what they had to read can be overwritten.
  bool peers_have_arrived() const {
    return std::all_of(peers_.begin(), peers_.end(), [&](int peer) {
      return static_cast<int32_t>(segment_.arrivals(peer, rank_) -
                                  segment_.arrivals(rank_, peer)) >= 0;
    });
  }

  void set_peers(const Match& match) {
    peers_.clear();
    for (const Announcement& part : match.parts) {
      if (part.rank != rank_) peers_.push_back(part.rank);
    }
  }

  void arrive() {
    for (int peer : peers_) ++segment_.arrivals(rank_, peer);
    if (!peers_have_arrived()) return;
    for (int peer : peers_) segment_.rank(peer).doorbell.nudge();
  }

 private:
  const Segment& segment_;
  const int rank_;
  std::vector<int> peers_;
};

class SlotTransfer : public Transfer {
 public:
  SlotTransfer(const Segment& segment, Lockstep& lockstep, const Exchange& exchange)
      : segment_(segment),
        lockstep_(lockstep),
        match_(exchange.match),
        rank_(match_.parts[exchange.me].rank),
        algorithm_(plan(exchange)),
        inboxes_(exchange.size()) {}

  Progress poll() override {
    if (!lockstep_.peers_have_arrived()) return Progress::kWaiting;
    if (step_ == 0) lockstep_.set_peers(match_);
    for (size_t i = 0; i < inboxes_.size(); ++i) {
      inboxes_[i] = segment_.slot(match_.parts[i].rank, step_ + 1);
    }
    algorithm_->run_step(step_, inboxes_, segment_.slot(rank_, step_));
    lockstep_.arrive();
    return ++step_ == algorithm_->step_count ? Progress::kDone : Progress::kMoved;
  }

 private:
  const Segment& segment_;
  Lockstep& lockstep_;
  const Match& match_;
  const int rank_;
  const std::unique_ptr<Algorithm> algorithm_;
  Inboxes inboxes_;
  size_t step_ = 0;
};

// Every rank's first step came with its announcement, so the second needs nobody else.
class PayloadTransfer : public Transfer {
 public:
  explicit PayloadTransfer(const Exchange& exchange) : exchange_(exchange) {}

  Progress poll() override {
    Inboxes inboxes;
    inboxes.reserve(exchange_.size());
    for (const Announcement& part : exchange_.match.parts) inboxes.push_back(part.payload->data());
    plan(exchange_)->run_step(1, inboxes, nullptr);
    return Progress::kDone;
  }

 private:
  const Exchange exchange_;
};

class SharedMemoryTransport : public Transport {
 public:
  SharedMemoryTransport(const Segment& segment, int rank)
      : segment_(segment),
        rank_(rank),
        payload_limit_(std::min(kLargestPayloadBytes, kDirectBytes / segment.size())),
        lockstep_(segment, rank) {}

  std::optional<std::vector<char>> payload(const Request& request) const override {
    if (request.kind == Kind::kAlltoall || request.kind == Kind::kReducescatter ||
        request.op == ReduceOp::kAdasum) {
      return std::nullopt;
    }
    if (request.kind == Kind::kBroadcast && request.root != rank_) return std::vector<char>();
    const Stream inputs(request.inputs);
    if (inputs.bytes() > payload_limit_) return std::nullopt;
    std::vector<char> payload(inputs.bytes());
    inputs.stage(0, payload.size(), payload.data(), request.prescale);
    return payload;
  }

  std::unique_ptr<Transfer> start(const Request& request, const Match& match) override {
    const Exchange exchange{request, match, match.index_of(rank_), segment_.slot_bytes()};
    if (std::all_of(match.parts.begin(), match.parts.end(),
                    [](const Announcement& part) { return part.payload.has_value(); })) {
      return std::make_unique<PayloadTransfer>(exchange);
    }
    return std::make_unique<SlotTransfer>(segment_, lockstep_, exchange);
  }

 private:
  const Segment& segment_;
  const int rank_;
  const size_t payload_limit_;
  Lockstep lockstep_;
};

}  // namespace

std::unique_ptr<Transport> make_shared_memory_transport(const Segment& segment, int rank) {
  return std::make_unique<SharedMemoryTransport>(segment, rank);
}

}  // namespace roundel
