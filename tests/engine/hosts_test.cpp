// Whole engines on several hosts in one process: real relays over socket pairs, and threads that
// carry the mail as MPI would.
#include <sys/socket.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "hosts/router.h"
#include "operations.h"
#include "scratch_file.h"
#include "tree/shape.h"

namespace roundel {
namespace {

// Does a collective once all its ranks have brought their parcels.
class Network {
 public:
  void carry(const std::shared_ptr<Parcel>& parcel, int rank) {
    std::unique_lock lock(mutex_);
    const std::vector<int>& ranks = *parcel->ranks;
    auto& parcels = waiting_[ranks];
    parcels.resize(ranks.size());
    parcels[std::find(ranks.begin(), ranks.end(), rank) - ranks.begin()] = parcel;
    if (std::count(parcels.begin(), parcels.end(), nullptr) == 0) {
      exchange(parcels);
      parcels.clear();
      ++collectives;
      changed_.notify_all();
    }
    changed_.wait(
        lock, [&] { return is_down_ || std::count(parcels.begin(), parcels.end(), parcel) == 0; });
    parcel->finished = !is_down_;
  }

  void go_down() {
    std::lock_guard lock(mutex_);
    is_down_ = true;
    changed_.notify_all();
  }

  std::atomic<int> collectives{0};

 private:
  static void exchange(const std::vector<std::shared_ptr<Parcel>>& all) {
    const Parcel& first = *all[0];
    auto start_of = [](const std::vector<size_t>& counts, size_t index) {
      return std::accumulate(counts.begin(), counts.begin() + index, size_t{0});
    };
    if (first.kind == Kind::kAllreduce) {
      std::vector<const char*> inputs;
      for (const auto& each : all) inputs.push_back(each->data.memory.get());
      best_kernels().reduce(first.dtype, ReduceOp::kSum, inputs.data(), inputs.size(),
                            first.data.memory.get(), first.data.bytes / size_of(first.dtype), 1);
    }
    for (size_t to = 0; to < all.size(); ++to) {
      Parcel& receiver = *all[to];
      CHECK(receiver.kind == first.kind && receiver.root == first.root);
      CHECK(receiver.kind == Kind::kAlltoall || receiver.data.bytes == first.data.bytes);
      for (size_t from = 0; from < all.size(); ++from) {
        const Parcel& sender = *all[from];
        const char* sent = sender.data.memory.get();
        if (first.kind == Kind::kAlltoall) {
          CHECK(sender.counts[to] == receiver.received_counts[from]);
          std::memcpy(receiver.received.memory.get() + start_of(receiver.received_counts, from),
                      sent + start_of(sender.counts, to), sender.counts[to]);
        } else if (first.kind == Kind::kAllgather) {
          const size_t at = start_of(first.counts, from);
          std::memmove(receiver.data.memory.get() + at, sent + at, first.counts[from]);
        } else if (static_cast<int>(from) == first.root) {
          std::memmove(receiver.data.memory.get(), sent, first.data.bytes);
        }
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::vector<int>, std::vector<std::shared_ptr<Parcel>>> waiting_;
  bool is_down_ = false;
};

struct Cluster {
  explicit Cluster(const std::vector<int>& host_of, Config config = {}) {
    config.hosts = make_hosts(host_of);
    const int count = config.hosts->count();
    std::vector<std::shared_ptr<const Segment>> segments;
    for (int host = 0; host < count; ++host) {
      segments.push_back(make_segment(config.hosts->ranks_on(host).size(), 1, count > 1));
    }
    neighbours.resize(count);
    for (int host = 1; host < count; ++host) {
      int ends[2];
      CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
      neighbours[host].parent = ends[0];
      neighbours[*tree_parent(host)].children.push_back(ends[1]);
    }
    batches.resize(host_of.size());
    for (config.rank = 0; config.rank < config.hosts->world_size(); ++config.rank) {
      const auto segment = segments[config.host()];
      const auto mailbox = std::make_shared<Mailbox>();
      engines.push_back(Engine::start(config, segment, make_router(*segment, config, mailbox),
                                      neighbours[config.host()]));
      carriers.emplace_back([=] {
        while (const std::shared_ptr<Mail> mail = mailbox->take()) {
          if (auto batch = std::dynamic_pointer_cast<DeviceBatch>(mail)) {
            std::this_thread::sleep_for(std::chrono::milliseconds(2));
            batches[config.rank].push_back(batch);
            batch->finished = true;
          } else {
            network.carry(std::static_pointer_cast<Parcel>(mail), config.rank);
          }
          segment->rank(config.local_rank()).doorbell.ring();
        }
      });
    }
  }

  ~Cluster() {
    engines.clear();
    network.go_down();
    for (std::thread& carrier : carriers) carrier.join();
    for (const Neighbours& each : neighbours) {
      if (each.parent) close(*each.parent);
      for (int fd : each.children) close(fd);
    }
  }

  template <class Body>
  void run(Body body) {
    in_parallel(engines.size(), [&](int rank) { body(*engines[rank], rank); });
  }

  Network network;
  std::vector<Neighbours> neighbours;  // By host.
  std::vector<std::shared_ptr<Engine>> engines;
  std::vector<std::thread> carriers;
  std::vector<std::vector<std::shared_ptr<DeviceBatch>>> batches;  // By rank.
};

int add_process_set(Engine& engine, std::vector<int64_t> ranks) {
  auto addition = make_operation(Kind::kAddProcessSet, "");
  addition->request.numbers = std::move(ranks);
  engine.run(addition);
  CHECK(addition->status.ok());
  return addition->value;
}

// Enough hosts for a tree of three levels.
std::vector<int> deep_layout() {
  std::vector<int> host_of(kFanOut + 3);
  std::iota(host_of.begin(), host_of.end(), 0);
  host_of.push_back(kFanOut + 1);
  return host_of;
}

Status barrier(Engine& engine) {
  auto operation = make_operation(Kind::kBarrier, "");
  engine.run(operation);
  return operation->status;
}

}  // namespace

TEST(hosts_of_any_sizes_run_overlapping_sets_in_any_order) {
  int seed = 0;
  for (std::vector<int> layout : {std::vector{0, 0, 1}, {0, 0, 1, 1}, {0, 1, 2, 1, 0, 2, 1}}) {
    ++seed;
    Cluster(layout).run([&](Engine& engine, int rank) {
      add_process_set(engine, {0, 1});
      add_process_set(engine, {1, 2});
      in_parallel(2, [&](int thread) { run_shuffled(engine, rank, 3, 10 * seed + thread, 18); });
    });
  }
}

TEST(messages_of_several_rounds_cross_whole) {
  const std::vector<int> everyone{0, 1, 2, 3};
  Cluster({0, 0, 1, 1}).run([&](Engine& engine, int rank) {
    for (int number = 0; number < 5; ++number) {
      const Kind kind = static_cast<Kind>(number);
      const size_t count = kind == Kind::kAllgather ? 1'600'012 : 6'400'012;
      auto operation = make_operation(kind, "", input_of(rank, count));
      operation->request.root = 3;
      engine.run(operation);
      CHECK(operation->output == expected_output(kind, everyone, rank, count));
    }
  });
}

TEST(the_timeline_of_a_deep_tree_is_whole_at_a_stop_and_at_a_shutdown) {
  Cluster cluster(deep_layout());
  const size_t size = cluster.engines.size();
  const ScratchFile file;
  cluster.run([&](Engine& engine, int rank) {
    for (bool stops : {true, false}) {
      if (rank == 0) engine.start_timeline(file.path, false, false);
      for (int step = 0; step < 3; ++step) engine.run(make_operation(Kind::kAllreduce, "", {1}));
      CHECK(barrier(engine).ok());
      if (rank > 0) continue;
      stops ? engine.stop_timeline() : engine.shutdown();
      CHECK(file.count("NETWORK_ALLREDUCE") == 3 * size && file.count("\"BARRIER") == size);
      CHECK(file.count(R"("ph":"B")") == file.count(R"("ph":"E")"));
    }
  });
}

TEST(a_deep_tree_matches_and_joins) {
  Cluster cluster(deep_layout());
  const int size = cluster.engines.size();
  cluster.run([&](Engine& engine, int rank) {
    run_shuffled(engine, rank, 1, 7, 6);
    // The ranks run out of data one by one: leaders, lanes and whole hosts.
    for (ReduceOp op : {ReduceOp::kSum, ReduceOp::kMin}) {
      for (int step = 0; step <= rank; ++step) {
        auto operation = make_operation(Kind::kAllreduce, "", Numbers(3, rank + 1));
        operation->request.op = op;
        engine.run(operation);
        const int sum = (size * (size + 1) - step * (step + 1)) / 2;
        CHECK(operation->output == Numbers(3, op == ReduceOp::kSum ? sum : step + 1));
      }
      auto join = make_operation(Kind::kJoin, "");
      engine.run(join);
      CHECK(join->status.ok() && join->value == size - 1);
    }
  });
}

TEST(allreduces_that_wait_together_cross_together) {
  for (int64_t fusion_bytes : {0, 1 << 20}) {
    Config config;
    config.fusion_bytes = fusion_bytes;
    Cluster cluster({0, 1}, config);
    cluster.run([](Engine& engine, int) {
      std::vector<std::shared_ptr<TestOperation>> all;
      for (int i = 0; i < 500; ++i) {
        engine.submit(all.emplace_back(make_operation(Kind::kAllreduce, "", Numbers(i, i))));
      }
      for (int i = 0; i < 500; ++i)
        CHECK(engine.wait(*all[i]) && all[i]->output == Numbers(i, 2 * i));
    });
    CHECK(fusion_bytes ? cluster.network.collectives < 499 : cluster.network.collectives == 499);
  }
}

TEST(every_rank_gets_the_same_batches_for_its_device) {
  for (std::vector<int> layout : {std::vector{0, 0, 0}, {0, 1, 1}}) {
    Cluster cluster(layout);
    cluster.run([](Engine& engine, int rank) {
      auto on_device = [&](Kind kind, int token) {
        auto operation = make_operation(kind, std::to_string(token), Numbers(token));
        operation->request.route = Route::kTorch;
        operation->request.token = token;
        engine.submit(operation);
        return operation;
      };
      std::vector<std::shared_ptr<TestOperation>> all;
      for (int i = 0; i < 100; ++i) all.push_back(on_device(Kind::kAllreduce, rank ? i : 99 - i));
      if (rank > 0) all.push_back(on_device(Kind::kSparseGather, 100));
      for (const auto& each : all) CHECK(engine.wait(*each) && each->status.ok());
      engine.run(make_operation(Kind::kJoin, ""));
    });
    const auto& first = cluster.batches[0];
    CHECK(first.size() < 100 && first.back()->tokens.empty());
    CHECK(first.back()->rows == std::vector<std::vector<int64_t>>{{0, 100, 100}});
    CHECK(first.back()->outputs.at(0).shape == Shape{200});
    for (const auto& theirs : cluster.batches) {
      CHECK(theirs.size() == first.size());
      for (size_t i = 0; i + 1 < first.size(); ++i) CHECK(theirs[i]->tokens == first[i]->tokens);
    }
  }
}

TEST(shutdown_on_one_host_finishes_what_matched_on_all) {
  for (int round = 0; round < 8; ++round) {
    Cluster({0, 0, 1, 1}).run([&](Engine& engine, int rank) {
      auto matched = make_operation(Kind::kAllreduce, "large", Numbers(300'000, 1));
      auto lonely = make_operation(Kind::kAllreduce, "only " + std::to_string(rank));
      engine.submit(lonely);
      engine.submit(matched);
      CHECK(barrier(engine).ok());
      if (rank == round % 4) engine.shutdown();
      CHECK(engine.wait(*matched) && matched->output == Numbers(300'000, 4));
      const std::string leaver = "rank " + std::to_string(round % 4) + " (n";
      CHECK(engine.wait(*lonely) && contains(lonely->status.message, leaver.c_str()));
      engine.shutdown();
      CHECK(!engine.fault());
    });
  }
}

TEST(a_failure_on_a_leaf_reaches_every_host) {
  Cluster(deep_layout()).run([](Engine& engine, int rank) {
    if (rank == kFanOut + 3) return engine.fail({Cause::kError, rank, "the leaf is on fire."});
    CHECK(barrier(engine).message == "Horovod has been shut down: the leaf is on fire.");
    CHECK(engine.fault()->cause == Cause::kError && engine.fault()->rank == kFanOut + 3);
  });
}

TEST(a_lost_connection_names_the_host) {
  Cluster cluster({0, 1, 2, 2});
  shutdown(*cluster.neighbours[2].parent, SHUT_WR);
  CHECK(contains(barrier(*cluster.engines[1]).message, "rank 2 (n2) has died, or the connection"));
}

TEST(a_stall_on_another_host_is_reported_with_its_rank) {
  Config config;
  config.stall_warning_ns = config.stall_shutdown_ns = 800 * kMillisecond;
  config.warns = false;
  Cluster({0, 1, 1}, config).run([](Engine& engine, int rank) {
    if (rank != 2)
      CHECK(contains(barrier(engine).message,
                     "ranks 0-1 wait for rank 2 (n1).\nMissing ranks:\n2!: [barrier]"));
  });
}

TEST(nonsense_on_a_connection_fails_the_job_and_crashes_nothing) {
  std::mt19937 random(1);
  Announcement plausible;
  plausible.ranks = RankSet(1);
  plausible.tensors = {{DType::kFloat32, {3}}};
  for (int round = 0; round < 60; ++round) {
    std::string body = encode(plausible);
    body.resize(random() % body.size());
    if (round % 2) std::generate(body.begin(), body.end(), [&] { return random(); });
    const uint32_t length = round % 5 ? body.size() : Link::kLargestBody + 1 + random() % 100;
    const char type = round % 7 ? 0 : 100;
    const std::string bytes = std::string(reinterpret_cast<const char*>(&length), 4) + type + body;
    Cluster cluster({0, 1});
    CHECK(write(*cluster.neighbours[1].parent, bytes.data(), bytes.size()) > 0);
    CHECK(contains(barrier(*cluster.engines[0]).message, "rank 1 (n1) sent a message that makes"));
  }
}

}  // namespace roundel
