// Matching on many hosts, simulated. The Combiner, the Matcher, the encoding and the tree are the
// real ones; connections are queues, and time is a number. It prints the figures of the docs.
#include <algorithm>
#include <cstdio>
#include <deque>
#include <functional>
#include <numeric>
#include <queue>
#include <random>
#include <utility>

#include "harness.h"
#include "tree/combiner.h"
#include "tree/relay.h"
#include "tree/shape.h"

namespace roundel {
namespace {

constexpr int kRanksPerHost = 12;
constexpr int64_t kHopNs = 50 * kMicrosecond;
constexpr int64_t kTickNs = 500 * kMillisecond;
constexpr size_t kHeaderBytes = 5;

struct Load {
  size_t connections = 0, messages = 0, bytes = 0;
};

class Simulation {
 public:
  Simulation(int host_count, bool is_cyclic) : random_(host_count) {
    std::vector<int> host_of(host_count * kRanksPerHost);
    for (size_t rank = 0; rank < host_of.size(); ++rank) {
      host_of[rank] = is_cyclic ? rank % host_count : rank / kRanksPerHost;
    }
    hosts_ = make_hosts(host_of);
    for (int host = 0; host < host_count; ++host) leaders_.emplace_back(hosts_, host);
    last_rank_.emplace(*hosts_);
  }

  int size() const { return hosts_->world_size(); }

  // Has each rank announce what `prepare` makes, at a random time within 10 ms of its `time_ns`,
  // unless that returns false. Returns the busiest leader's load, on the network alone.
  Load run(Kind kind, const std::function<bool(int, Announcement&)>& prepare) {
    matches.clear();
    for (Leader& leader : leaders_) leader.load = {};
    const int64_t start_ns = now_;
    for (int rank = 0; rank < size(); ++rank) {
      Announcement each;
      each.kind = kind;
      each.name = kind == Kind::kJoin ? "join" : "allreduce.layer4.2.conv3.weight";
      each.ranks = RankSet(rank);
      each.tensors = {{DType::kFloat32, {2048, 512, 1, 1}}};
      if (!prepare(rank, each)) continue;
      each.time_ns += start_ns + random_() % (10 * kMillisecond);
      events_.push({each.time_ns, sent_++, hosts_->host_of(rank), false, encode(each)});
    }
    for (int64_t tick_ns = now_ + kTickNs; !events_.empty();) {
      if (tick_ns < events_.top().time_ns) {
        now_ = std::exchange(tick_ns, tick_ns + kTickNs);
        for (Leader& leader : leaders_) leader.combiner.release_overdue(now_), pass_on(leader);
        continue;
      }
      const Event event = events_.top();
      events_.pop();
      now_ = event.time_ns;
      Leader& leader = leaders_[event.host];
      event.is_ordered ? order(leader, event.record)
                       : leader.combiner.add(decode(event.record), now_);
      pass_on(leader);
    }
    Load most;
    for (int host = 0; host < hosts_->count(); ++host) {
      const size_t connections = tree_children(host, hosts_->count()).size() + (host > 0);
      most = {std::max(most.connections, connections),
              std::max(most.messages, leaders_[host].load.messages),
              std::max(most.bytes, leaders_[host].load.bytes)};
    }
    return most;
  }

  std::vector<Match> matches;  // As the last rank has found them.

 private:
  struct Leader {
    Leader(std::shared_ptr<const Hosts> hosts, int host)
        : config{hosts->ranks_on(host)[0], hosts}, combiner(config) {}

    Config config;
    Combiner combiner;
    Load load;
  };
  struct Event {
    int64_t time_ns;
    uint64_t number;
    int host;
    bool is_ordered;
    std::string record;

    bool operator<(const Event& other) const {
      return std::tie(time_ns, number) > std::tie(other.time_ns, other.number);
    }
  };

  void send(Leader& from, int to, bool is_ordered, const std::string& record) {
    for (Load* load : {&from.load, &leaders_[to].load}) {
      ++load->messages;
      load->bytes += kHeaderBytes + record.size();
    }
    events_.push({now_ + kHopNs, sent_++, to, is_ordered, record});
  }

  void pass_on(Leader& leader) {
    const std::optional<int> parent = tree_parent(leader.config.host());
    std::vector<Announcement> ready = std::exchange(leader.combiner.ready, {});
    if (!parent && !ready.empty()) ready.push_back(make_seal(leader.config));
    for (const Announcement& each : ready) {
      parent ? send(leader, *parent, false, encode(each)) : order(leader, encode(each));
    }
  }

  void order(Leader& leader, const std::string& record) {
    const int host = leader.config.host();
    for (int child : tree_children(host, hosts_->count())) send(leader, child, true, record);
    const Announcement announcement = decode(record);
    leader.combiner.follow(announcement);
    if (host + 1 == hosts_->count() && announcement.kind != Kind::kSeal) {
      last_rank_->add(Announcement(announcement), matches);
    }
  }

  std::mt19937 random_;
  std::shared_ptr<const Hosts> hosts_;
  std::deque<Leader> leaders_;
  std::optional<Matcher> last_rank_;
  std::priority_queue<Event> events_;
  uint64_t sent_ = 0;
  int64_t now_ = 0;
};

// Up from each child, and down to each with a seal; the same with the parent.
constexpr size_t kMostMessages = 3 * (kFanOut + 1);

void simulate(int host_count, bool is_cyclic) {
  Simulation job(host_count, is_cyclic);
  auto measure = [&](const char* title, size_t most_messages, Kind kind, auto prepare) {
    const Load load = job.run(kind, prepare);
    std::printf("| %s | %d x %d%s | %zu | %zu | %.1f KiB |\n", title, host_count, kRanksPerHost,
                is_cyclic ? ", cyclic" : "", load.connections, load.messages, load.bytes / 1024.0);
    CHECK(load.connections <= kFanOut + 1 && load.messages <= most_messages);
    CHECK(job.matches.size() == 1 && job.matches[0].has_everyone());
    return job.matches[0];
  };
  auto everyone = [](int, Announcement&) { return true; };
  CHECK(measure("Allreduce", kMostMessages, Kind::kAllreduce, everyone).status.ok());
  measure("Allreduce, one rank 30 s late", 5 * kMostMessages, Kind::kAllreduce,
          [&](int rank, Announcement& each) {
            each.time_ns = rank == job.size() - 1 ? 30 * kSecond : 0;
            return true;
          });
  const Match mismatch = measure("Allreduce, one rank's shape wrong", 2 * kMostMessages,
                                 Kind::kAllreduce, [](int rank, Announcement& each) {
                                   each.tensors[0].shape[0] += rank == 20;
                                   return true;
                                 });
  CHECK(contains(mismatch.status.message, "; rank 20 (n"));
  measure("Allgather of 4 different lengths", 4 * kMostMessages, Kind::kAllgather,
          [](int rank, Announcement& each) {
            each.tensors[0].shape[0] = rank % 4;
            return true;
          });
  const Match join = measure("Join", kMostMessages, Kind::kJoin, [](int rank, Announcement& each) {
    each.time_ns = rank == 17 ? 20 * kMillisecond : 0;
    each.numbers = {rank};
    return true;
  });
  CHECK(join.value == 17);
}

}  // namespace

TEST(simulated_load_is_bounded_at_any_number_of_hosts) {
  simulate(32, false);
  simulate(1024, false);
  simulate(1024, true);
}

// Whatever is held and whenever it is let go, an operation has the ranks that didn't join first.
TEST(simulated_joins_never_overtake_what_their_ranks_announced) {
  Simulation job(kFanOut + 4, false);
  std::mt19937 random(5);
  for (int round = 0; round < 20; ++round) {
    std::vector<int> fates(job.size());
    for (int& fate : fates) fate = random() % 3;
    fates[random() % fates.size()] = 0;
    auto joins = [&](int fate) {
      job.run(Kind::kJoin, [&](int rank, Announcement& each) {
        each.numbers = {rank};
        each.time_ns = random() % (round % 4 * kSecond + 1);
        return fates[rank] == fate;
      });
    };
    auto reduces = [&](int fate) {
      job.run(Kind::kAllreduce, [&](int rank, Announcement&) { return fates[rank] == fate; });
    };
    reduces(1), joins(1), joins(2), reduces(0);
    CHECK(job.matches.size() == 1);
    for (int rank = 0; rank < job.size(); ++rank) {
      CHECK(job.matches[0].has_part(rank) == (fates[rank] != 2));
    }
    joins(0);
    CHECK(job.matches.size() == 1 && job.matches[0].has_everyone());
  }
}

}  // namespace roundel
