// Whole engines, several in one process, each with threads that submit and wait.
#include "engine/engine.h"

#include <algorithm>
#include <future>
#include <numeric>
#include <random>

#include "engine/outputs.h"
#include "harness.h"
#include "shm/transport.h"

namespace roundel {
namespace {

using Numbers = std::vector<int32_t>;

struct TestOperation : Operation {
  char* allocate(size_t, const Layout& layout) override {
    if (has_no_memory) return nullptr;
    output.resize(element_count(layout.shape));
    return reinterpret_cast<char*>(output.data());
  }

  Numbers input, output;
  bool has_no_memory = false;
};

Numbers input_of(int rank, size_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), rank * 1000);
  return numbers;
}

auto make_operation(Kind kind, std::string name, Numbers input = {}, int process_set = 0) {
  auto operation = std::make_shared<TestOperation>();
  operation->input = std::move(input);
  Request& request = operation->request;
  request.kind = kind;
  request.name = std::move(name);
  request.process_set = process_set;
  Layout layout{DType::kInt32, {static_cast<int64_t>(operation->input.size())}};
  request.inputs.push_back({layout, reinterpret_cast<char*>(operation->input.data()), {}});
  return operation;
}

Numbers expected_output(Kind kind, const std::vector<int>& members, int rank, size_t count) {
  const size_t size = members.size();
  const size_t me = std::find(members.begin(), members.end(), rank) - members.begin();
  Numbers sum(count), gathered, exchanged;
  for (int member : members) {
    const Numbers input = input_of(member, count);
    for (size_t i = 0; i < count; ++i) sum[i] += input[i];
    gathered.insert(gathered.end(), input.begin(), input.end());
    const auto share = input.begin() + me * (count / size);
    exchanged.insert(exchanged.end(), share, share + count / size);
  }
  const RowRange rows = share_of(count, me, size);
  if (kind == Kind::kReducescatter)
    return {sum.begin() + rows.first, sum.begin() + rows.first + rows.count};
  if (kind == Kind::kBroadcast) return input_of(members.back(), count);
  return kind == Kind::kAllreduce ? sum : kind == Kind::kAlltoall ? exchanged : gathered;
}

template <class Body>
void in_parallel(int count, Body body) {
  std::vector<std::thread> threads;
  for (int index = 0; index < count; ++index) threads.emplace_back(body, index);
  for (std::thread& thread : threads) thread.join();
}

// Runs body(engine, rank) on every rank. All of them finish before any engine stops.
template <class Body>
void run_job(int size, int cores, Body body, Config config = {}) {
  auto segment = make_segment(size, cores);
  std::vector<std::shared_ptr<Engine>> engines;
  for (config.rank = 0; config.rank < size; ++config.rank) {
    engines.push_back(
        Engine::start(config, segment, make_shared_memory_transport(*segment, config.rank)));
  }
  in_parallel(size, [&](int rank) { body(*engines[rank], rank); });
}

// Every rank draws the same operations, and submits them in an order of its own.
void run_shuffled(Engine& engine, int rank, int set_count, int seed) {
  std::mt19937 shared(seed), own(seed * 100 + rank);
  std::vector<std::pair<std::shared_ptr<TestOperation>, Numbers>> cases;
  for (int i = 0; i < 30; ++i) {
    const auto kind = static_cast<Kind>(shared() % 5);
    const int set = shared() % set_count;
    const std::vector<int> members = *engine.members(set);
    const size_t count = shared() % (1 << shared() % 16) * members.size();
    if (!std::count(members.begin(), members.end(), rank)) continue;
    auto operation =
        make_operation(kind, std::to_string(seed * 100 + i), input_of(rank, count), set);
    operation->request.root = members.back();
    cases.emplace_back(operation, expected_output(kind, members, rank, count));
  }
  std::shuffle(cases.begin(), cases.end(), own);
  // Short waits make the role of driver change hands in the middle of transfers.
  for (auto& each : cases) {
    own() % 2 ? void(engine.submit(each.first)) : engine.run(each.first, own() % 50 * kMicrosecond);
  }
  for (auto& [operation, expected] : cases) {
    while (!engine.wait(*operation, own() % 2 ? 30 * kMicrosecond : kForever)) continue;
    CHECK(operation->status.ok() && operation->output == expected);
  }
}

}  // namespace

TEST(threads_submit_in_any_order_to_overlapping_sets) {
  for (int size = 1; size <= 5; ++size) {
    for (int cores : {1, size}) {
      run_job(size, cores, [=](Engine& engine, int rank) {
        for (int first = 0; size > 2 && first + 1 < size; ++first) {
          auto addition = make_operation(Kind::kAddProcessSet, "");
          addition->request.numbers = {first, first + 1};
          engine.run(addition);
          CHECK(addition->value == first + 1);
        }
        in_parallel(3, [&](int thread) {
          run_shuffled(engine, rank, size > 2 ? size : 1, size * 10 + thread);
        });
      });
    }
  }
}

TEST(submissions_overflow_the_log_while_a_rank_does_nothing) {
  run_job(2, 2, [](Engine& engine, int rank) {
    if (rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    std::vector<std::shared_ptr<TestOperation>> operations;
    for (size_t i = 0; i < Segment::kCellCount; ++i) {
      engine.submit(operations.emplace_back(make_operation(Kind::kAllreduce, "", Numbers(100, i))));
    }
    for (size_t i = 0; i < operations.size(); ++i) {
      CHECK(engine.wait(*operations[i]) && operations[i]->output == Numbers(100, 2 * i));
    }
  });
}

TEST(a_callback_may_run_the_next_operation) {
  Config holding;
  holding.hold_ns = kMillisecond;
  for (Config config : {Config{}, holding}) {
    auto body = [](Engine& engine, int) {
      for (int round = 0; round < 20; ++round) {
        std::promise<Numbers> result;
        auto first = make_operation(Kind::kAllreduce, "same", Numbers(9000, 1));
        first->on_done = [&] {
          auto second = make_operation(Kind::kAllreduce, "same", first->output);
          engine.run(second);
          result.set_value(second->output);
        };
        auto future = result.get_future();
        engine.submit(first);
        CHECK(future.get() == Numbers(9000, 9));
      }
    };
    run_job(3, 3, body, config);
  }
}

TEST(shutdown_finishes_what_matched_and_fails_the_rest) {
  for (int round = 0; round < 20; ++round) {
    run_job(3, round % 2 ? 1 : 3, [](Engine& engine, int rank) {
      auto matched = make_operation(Kind::kAllreduce, "large", Numbers(100'000, 1));
      auto lonely = make_operation(Kind::kAllreduce, "only " + std::to_string(rank));
      engine.submit(lonely);
      engine.submit(matched);
      engine.run(make_operation(Kind::kBarrier, ""));
      if (rank == 1) engine.shutdown();
      CHECK(engine.wait(*matched) && matched->output == Numbers(100'000, 3));
      CHECK(engine.wait(*lonely) && contains(lonely->status.message, "rank 1"));
      auto late = make_operation(Kind::kBarrier, "");
      CHECK(!engine.submit(late) && late->status.failure == Failure::kJobEnded);
    });
  }
}

TEST(a_failure_notice_reaches_every_rank) {
  run_job(3, 3, [](Engine& engine, int rank) {
    if (rank == 2) return engine.fail("rank 9 (far away) is frozen.");
    auto operation = make_operation(Kind::kBarrier, "");
    engine.run(operation);
    CHECK(operation->status.message == "Horovod has been shut down: rank 9 (far away) is frozen.");
  });
}

TEST(a_rank_without_memory_fails_the_job_rather_than_hang_it) {
  run_job(3, 3, [](Engine& engine, int rank) {
    auto operation = make_operation(Kind::kAllgather, "big", Numbers(100'000));
    operation->has_no_memory = rank == 1;
    engine.run(operation);
    CHECK(contains(operation->status.message, "rank 1") &&
          contains(operation->status.message, "no memory for a result of 1200000 bytes"));
  });
}

TEST(a_rank_can_be_missed_as_soon_as_its_engine_has_started) {
  for (int round = 0; round < 20; ++round) {
    auto segment = make_segment(1, 1);
    auto engine = Engine::start({}, segment, make_shared_memory_transport(*segment, 0));
    CHECK(segment->rank(0).lifeline.state() == Lifeline::kHeld);
  }
}

TEST(a_rank_that_never_starts_is_named) {
  auto segment = make_segment(2, 2);
  Config config;
  config.start_timeout_ns = kMillisecond;
  auto engine = Engine::start(config, segment, make_shared_memory_transport(*segment, 0));
  auto operation = make_operation(Kind::kBarrier, "");
  engine->run(operation);
  CHECK(contains(operation->status.message, "rank 1 () did not finish init()"));
}

}  // namespace roundel
