// Broadcast, gathers and alltoall between hosts. No byte crosses to a host twice.
#include <numeric>

#include "hosts/plan.h"
#include "shm/splits.h"

namespace roundel {
namespace {

class BroadcastPlan : public Plan {
 public:
  explicit BroadcastPlan(const Journey& journey) : Plan(journey), input_(journey.request.inputs) {
    const Request& request = journey.request;
    const size_t root = position_of(*crew_.members, request.root);
    for (size_t host = 0; host < crew_.by_host.size(); ++host) {
      const std::vector<size_t>& theirs = crew_.by_host[host];
      const auto found = std::find(theirs.begin(), theirs.end(), root);
      if (found == theirs.end()) continue;
      root_host_ = host;
      root_index_ = found - theirs.begin();
    }
    is_root_ = crew_.here()[crew_.me] == root;
    if (!is_root_ || !is_in_place(request)) output_ = Stream(request.outputs);
    cut(input_.bytes());
  }

  std::unique_ptr<Algorithm> collect(Round& round) override {
    std::vector<Stream> received;
    if (carries(round)) {
      const size_t bytes = bytes_in(input_.bytes(), my_part(round));
      make_parcel(round, Kind::kBroadcast, bytes).root = static_cast<int>(root_host_);
      received.resize(root_index_);
      received.push_back(stream_of(round.data, 0, bytes));
    }
    if (crew_.host != root_host_) return nullptr;
    Routing to_lanes = routing(true, width(input_.bytes()));
    if (is_root_) to_lanes.sent = windows(input_, round);
    return plan_copy(std::move(to_lanes), std::move(received));
  }

  std::unique_ptr<Algorithm> deliver(Round& round) override {
    Routing from_lanes = routing(false, width(input_.bytes()));
    if (carries(round)) from_lanes.sent = {stream_of(round.data, 0, round.data.bytes())};
    return plan_copy(std::move(from_lanes), windows(output_, round));
  }

 private:
  const Stream input_;
  Stream output_;
  size_t root_host_ = 0, root_index_ = 0;
  bool is_root_ = false;
};

// A part has a window of every member's tensors, host by host.
class GatherPlan : public Plan {
 public:
  explicit GatherPlan(const Journey& journey) : Plan(journey), input_(journey.request.inputs) {
    const std::vector<const Announcement*> senders = journey.match.by_member();
    outputs_ = split_gathered(journey.request.outputs, senders);
    for (const Announcement* sender : senders) {
      bytes_.push_back(sender ? stream_bytes(sender->tensors) : 0);
    }
    for (const Layout& tensor : journey.match.parts[0].tensors) {
      unit_ = std::max(unit_, size_of(tensor.dtype));
    }
    cut(std::accumulate(bytes_.begin(), bytes_.end(), size_t{0}));
  }

  std::unique_ptr<Algorithm> collect(Round& round) override {
    Routing to_lanes = routing(true, 0);
    for (size_t member : crew_.here()) {
      to_lanes.longest = std::max(to_lanes.longest, width(bytes_[member]));
    }
    to_lanes.sent = windows(input_, round);
    std::vector<Stream> received;
    if (carries(round)) {
      std::vector<size_t> counts;
      for (const std::vector<size_t>& theirs : crew_.by_host) {
        counts.push_back(0);
        for (size_t member : theirs) counts.back() += block_bytes(member, my_part(round));
      }
      size_t at = std::accumulate(counts.begin(), counts.begin() + crew_.host, size_t{0});
      const size_t bytes = std::accumulate(counts.begin() + crew_.host, counts.end(), at);
      make_parcel(round, Kind::kAllgather, bytes).counts = std::move(counts);
      for (size_t member : crew_.here()) {
        received.push_back(stream_of(round.data, at, block_bytes(member, my_part(round))));
        at += received.back().bytes();
      }
    }
    return plan_copy(std::move(to_lanes), std::move(received));
  }

  std::unique_ptr<Algorithm> deliver(Round& round) override {
    Routing from_lanes = routing(false, 0);
    if (carries(round)) from_lanes.sent = {stream_of(round.data, 0, round.data.bytes())};
    std::vector<Stream> received(round.lanes);
    for (size_t lane = 0; lane < round.lanes; ++lane) {
      size_t at = 0;
      for (const std::vector<size_t>& theirs : crew_.by_host) {
        for (size_t member : theirs) {
          place(received[lane], outputs_[member], round.first_part + lane, at);
          at += block_bytes(member, round.first_part + lane);
        }
      }
      from_lanes.longest = std::max(from_lanes.longest, at);
    }
    return plan_copy(std::move(from_lanes), std::move(received));
  }

 private:
  // Padded, so that the next block's elements are aligned.
  size_t block_bytes(size_t member, size_t part) const {
    return (bytes_in(bytes_[member], part) + unit_ - 1) / unit_ * unit_;
  }

  const Stream input_;
  std::vector<Stream> outputs_;  // By member.
  std::vector<size_t> bytes_;
  size_t unit_ = 1;
};

// A part has a window of every message. A host's block for another is by sender, then by receiver.
class MessagesPlan : public Plan {
 public:
  MessagesPlan(const Journey& journey, Messages messages)
      : Plan(journey), messages_(std::move(messages)) {
    size_t most = 0;
    for (const std::vector<size_t>& theirs : crew_.by_host) {
      size_t sent = 0, received = 0;
      for (size_t member : theirs) {
        sent += messages_.sent_totals[member];
        received += messages_.received_totals[member];
      }
      most = std::max({most, sent, received});
    }
    cut(most);
    for (size_t i = 0; most > 0 && i < crew_.here().size(); ++i) {
      size_t sent = 0, received = 0;
      for (size_t other = 0; other < crew_.size(); ++other) {
        sent += bytes_between(crew_.here()[i], other, 0);
        received += bytes_between(other, crew_.here()[i], 0);
      }
      longest_sent_ = std::max(longest_sent_, sent);
      longest_received_ = std::max(longest_received_, received);
    }
  }

  std::unique_ptr<Algorithm> collect(Round& round) override {
    Routing to_lanes = routing(true, longest_sent_);
    to_lanes.sent = end_to_end(messages_.sent, round);
    std::vector<Stream> received;
    if (carries(round)) {
      const size_t part = my_part(round);
      std::vector<size_t> counts, received_counts;
      for (const std::vector<size_t>& theirs : crew_.by_host) {
        counts.push_back(bytes_between(crew_.here(), theirs, part));
        received_counts.push_back(bytes_between(theirs, crew_.here(), part));
      }
      const size_t total = std::accumulate(counts.begin(), counts.end(), size_t{0});
      make_parcel(round, Kind::kAlltoall, total).counts = std::move(counts);
      expect(round, std::move(received_counts));
      received.resize(crew_.here().size());
      size_t at = 0;
      for (const std::vector<size_t>& theirs : crew_.by_host) {
        for (size_t i = 0; i < received.size(); ++i) {
          const size_t bytes = bytes_between(std::vector{crew_.here()[i]}, theirs, part);
          received[i].append(round.data, at, bytes);
          at += bytes;
        }
      }
    }
    return plan_copy(std::move(to_lanes), std::move(received));
  }

  std::unique_ptr<Algorithm> deliver(Round& round) override {
    Routing from_lanes = routing(true, longest_received_);
    if (carries(round)) from_lanes.sent.resize(crew_.here().size());
    size_t at = 0;
    for (const std::vector<size_t>& theirs : crew_.by_host) {
      for (size_t sender : theirs) {
        for (size_t i = 0; i < from_lanes.sent.size(); ++i) {
          const size_t bytes = bytes_between(sender, crew_.here()[i], my_part(round));
          from_lanes.sent[i].append(round.received, at, bytes);
          at += bytes;
        }
      }
    }
    return plan_copy(std::move(from_lanes), end_to_end(messages_.received, round));
  }

 private:
  size_t bytes_between(size_t sender, size_t receiver, size_t part) const {
    return bytes_in(messages_.bytes(sender, receiver), part);
  }

  size_t bytes_between(const std::vector<size_t>& senders, const std::vector<size_t>& receivers,
                       size_t part) const {
    size_t bytes = 0;
    for (size_t sender : senders) {
      for (size_t receiver : receivers) bytes += bytes_between(sender, receiver, part);
    }
    return bytes;
  }

  // For each lane, its windows of all the streams, host by host.
  std::vector<Stream> end_to_end(const std::vector<Stream>& by_member, const Round& round) const {
    std::vector<Stream> joined(round.lanes);
    for (size_t lane = 0; lane < round.lanes; ++lane) {
      for (const std::vector<size_t>& theirs : crew_.by_host) {
        for (size_t member : theirs) {
          place(joined[lane], by_member[member], round.first_part + lane, joined[lane].bytes());
        }
      }
    }
    return joined;
  }

  const Messages messages_;
  size_t longest_sent_ = 0, longest_received_ = 0;  // In the first part, which has most.
};

}  // namespace

std::unique_ptr<Plan> plan_broadcast(const Journey& journey) {
  return std::make_unique<BroadcastPlan>(journey);
}

std::unique_ptr<Plan> plan_gather(const Journey& journey) {
  return std::make_unique<GatherPlan>(journey);
}

std::unique_ptr<Plan> plan_messages(const Journey& journey, Messages messages) {
  return std::make_unique<MessagesPlan>(journey, std::move(messages));
}

std::unique_ptr<Plan> plan_alltoall(const Journey& journey) {
  const Crew& crew = journey.crew;
  const std::vector<const Announcement*> parts = journey.match.by_member();
  const size_t me = crew.here()[crew.me], row_bytes = journey.request.inputs[0].row_bytes();
  Messages messages;
  messages.bytes = [=](size_t sender, size_t receiver) {
    return parts[sender]->numbers[receiver] * row_bytes;
  };
  messages.sent_totals.resize(crew.size());
  messages.received_totals.resize(crew.size());
  for (const Announcement& part : journey.match.parts) {
    const std::vector<int> senders = part.ranks.list();
    size_t total = 0;
    for (size_t receiver = 0; receiver < crew.size(); ++receiver) {
      total += part.numbers[receiver] * row_bytes;
      messages.received_totals[receiver] += senders.size() * part.numbers[receiver] * row_bytes;
    }
    for (int rank : senders) messages.sent_totals[position_of(*crew.members, rank)] = total;
  }
  std::vector<int64_t> rows_from;
  for (const Announcement* part : parts) rows_from.push_back(part->numbers[me]);
  messages.sent = split_rows(journey.request.inputs[0], parts[me]->numbers);
  messages.received = split_rows(journey.request.outputs[0], rows_from);
  return plan_messages(journey, std::move(messages));
}

}  // namespace roundel
