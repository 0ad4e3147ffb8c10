// Operations on 32-bit integers, and what they should give.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include "engine/engine.h"
#include "engine/outputs.h"
#include "harness.h"

namespace roundel {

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

inline Numbers input_of(int rank, size_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), rank * 1000);
  return numbers;
}

inline auto make_operation(Kind kind, std::string name, Numbers input = {}, int process_set = 0) {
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

inline Numbers expected_output(Kind kind, const std::vector<int>& members, int rank, size_t count) {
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

// Every rank draws the same operations, and submits them in an order of its own.
inline void run_shuffled(Engine& engine, int rank, int set_count, int seed, int size_bits = 16) {
  std::mt19937 shared(seed), own(seed * 100 + rank);
  std::vector<std::pair<std::shared_ptr<TestOperation>, Numbers>> cases;
  for (int i = 0; i < 30; ++i) {
    const auto kind = static_cast<Kind>(shared() % 5);
    const int set = shared() % set_count;
    const std::vector<int> members = *engine.members(set);
    const size_t count = shared() % (1 << shared() % size_bits) * members.size();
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

}  // namespace roundel
