#include "shm/log.h"

#include <random>
#include <stdexcept>
#include <thread>

#include "engine/announcement.h"
#include "harness.h"

namespace roundel {
namespace {

// Some are longer than the whole ring.
std::string record_of(int rank, int number) {
  const size_t length = number % 100 == 7 ? 1'500'000 : 1 + (number * 37 + rank) % 400;
  return std::string(length, static_cast<char>(rank * 50 + number));
}

}  // namespace

TEST(all_ranks_read_all_records_in_one_order) {
  constexpr int kRanks = 3, kRecords = 300;
  auto segment = make_segment(kRanks, 1);
  std::vector<int> orders[kRanks];
  std::vector<std::thread> threads;
  for (int rank = 0; rank < kRanks; ++rank) {
    threads.emplace_back([&, rank] {
      Log log(*segment, rank);
      int written = 0, read[kRanks] = {};
      std::string rest;
      while (orders[rank].size() < kRanks * kRecords) {
        if (rest.empty() && written < kRecords) rest = record_of(rank, written++);
        if (!rest.empty()) rest.erase(0, log.append(rest));
        while (auto record = log.read()) {
          CHECK(record->bytes == record_of(record->rank, read[record->rank]++));
          orders[rank].push_back(record->rank);
        }
        std::this_thread::yield();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(orders[0] == orders[1] && orders[0] == orders[2]);
}

TEST(a_rank_that_has_left_holds_nobody_up) {
  auto segment = make_segment(2, 2);
  Log writer(*segment, 0), idle(*segment, 1);
  while (writer.append("x")) CHECK(writer.read());
  idle.leave();
  CHECK(writer.append("x") == 1 && !idle.read());
}

TEST(the_segment_of_any_job_fits_in_64_mib) {
  for (int size : {1, 2, 3, 16, 64, 128, 256}) {
    for (int cores : {1, size}) {
      auto segment = make_segment(size, cores);
      const char* start = reinterpret_cast<char*>(&segment->log_tail());
      CHECK(segment->slot(size - 1, 1) + segment->slot_bytes() - start < 40 << 20);
    }
  }
}

TEST(announcements_survive_encoding_and_damage_is_caught) {
  Announcement sent;
  sent.kind = Kind::kAlltoall;
  sent.name = "a name";
  sent.postscale = 0.25;
  sent.tensors = {{DType::kBFloat16, {3, 0, 5}}, {DType::kBool, {}}};
  sent.numbers = {1, -2};
  sent.payload.emplace(9, 'p');
  const std::string record = encode(sent);
  const Announcement got = decode(record);
  CHECK(got.name == sent.name && got.postscale == 0.25 && got.numbers == sent.numbers);
  CHECK(got.tensors[0].shape == sent.tensors[0].shape && got.payload == sent.payload);
  CHECK(encode(got) == record);

  auto is_refused = [](std::string_view damaged) {
    try {
      decode(damaged);
      return false;
    } catch (const std::logic_error&) {
      return true;
    }
  };
  for (size_t length = 0; length < record.size(); ++length)
    CHECK(is_refused(record.substr(0, length)));
  std::mt19937 random(3);
  int refused = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string damaged = record;
    for (int i = 0; i < 3; ++i) damaged[random() % damaged.size()] = static_cast<char>(random());
    refused += is_refused(damaged);
  }
  CHECK(refused > 0);
}

}  // namespace roundel
