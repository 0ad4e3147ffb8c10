#include "engine/matcher.h"

#include "engine/divergence.h"
#include "engine/text.h"
#include "harness.h"

namespace roundel {
namespace {

std::vector<Match> add(Matcher& matcher, int rank, Kind kind, std::string name = "",
                       int process_set = 0, Shape shape = {2}) {
  Announcement announcement;
  announcement.ranks = RankSet(rank);
  announcement.kind = kind;
  announcement.name = name;
  announcement.process_set = process_set;
  announcement.tensors = {{DType::kFloat32, shape}};
  const Shape numbers = kind == Kind::kJoin ? Shape{rank} : shape;
  announcement.numbers.assign(numbers.begin(), numbers.end());
  std::vector<Match> matches;
  matcher.add(std::move(announcement), matches);
  return matches;
}

}  // namespace

TEST(a_mismatch_names_the_ranks_and_their_values) {
  const auto hosts = one_host(4);
  Matcher matcher(*hosts);
  for (int rank : {2, 0, 1}) CHECK(add(matcher, rank, Kind::kAllreduce, "allreduce.fc1").empty());
  auto matches = add(matcher, 3, Kind::kAllreduce, "allreduce.fc1", 0, {2, 5});
  CHECK(matches.at(0).status.message ==
        "allreduce \"fc1\": Mismatched shapes. Ranks 0-2 sent (2,); rank 3 sent (2, 5). Every "
        "rank must build the same model.");
}

TEST(a_mismatch_between_hosts_names_the_host) {
  const auto hosts = make_hosts({0, 0, 1, 1});
  Matcher matcher(*hosts);
  for (int rank : {2, 0, 1}) add(matcher, rank, Kind::kAllreduce, "x");
  CHECK(contains(add(matcher, 3, Kind::kAllreduce, "x", 0, {5}).at(0).status.message,
                 "Ranks 0-2 sent (2,); rank 3 (n1) sent (5,)."));
}

TEST(one_name_for_two_kinds_is_a_mismatch) {
  const auto hosts = one_host(2);
  Matcher matcher(*hosts);
  add(matcher, 0, Kind::kAllreduce, "x");
  CHECK(contains(add(matcher, 1, Kind::kAllgather, "x").at(0).status.message,
                 "Rank 0 sent allreduce; rank 1 sent allgather"));
}

TEST(members_open_a_group_alone_and_its_kinds_share_one_sequence) {
  const auto hosts = one_host(5);
  Matcher matcher(*hosts);
  auto open = [&](int rank, int label) {
    return add(matcher, rank, Kind::kOpenGroup, "", 0, {label, 0, 2, 2, 3, 0, 1}).at(0).value;
  };
  CHECK(open(3, 7) == -1 && open(2, 8) == -2 && open(0, 7) == -1);
  CHECK(*matcher.members(-1) == std::vector<int>({0, 2, 3}));
  CHECK(!matcher.members(-3) && matcher.process_set_count() == 1);
  for (int rank : {0, 2}) CHECK(add(matcher, rank, Kind::kAllreduce, "", -1).empty());
  CHECK(add(matcher, 3, Kind::kJoin).empty());
  CHECK(contains(add(matcher, 3, Kind::kLeaveGroup, "", -1).at(0).status.message,
                 "sent allreduce; rank 3 sent leave_group"));
}

TEST(a_join_releases_what_waited_oldest_first) {
  const auto hosts = one_host(2);
  Matcher matcher(*hosts);
  for (int i = 0; i < 50; ++i) add(matcher, 0, Kind::kAllreduce, std::to_string(i));
  add(matcher, 0, Kind::kAllreduce);
  auto released = add(matcher, 1, Kind::kJoin);
  CHECK(released.size() == 51);
  for (int i = 0; i < 50; ++i) CHECK(released[i].parts.at(0).name == std::to_string(i));
  CHECK(add(matcher, 0, Kind::kJoin).at(0).value == 0);
  CHECK(add(matcher, 0, Kind::kAllreduce).empty());
  CHECK(add(matcher, 1, Kind::kAllreduce).at(0).parts.size() == 2);
}

TEST(removing_a_set_fails_what_waited_in_it_and_what_comes_late) {
  const auto hosts = one_host(3);
  Matcher matcher(*hosts);
  for (int rank : {0, 1, 2}) add(matcher, rank, Kind::kAddProcessSet, "", 0, {0, 1});
  CHECK(add(matcher, 0, Kind::kAllreduce, "x", 1).empty());
  for (int rank : {0, 1}) add(matcher, rank, Kind::kRemoveProcessSet, "", 0, {1});
  auto matches = add(matcher, 2, Kind::kRemoveProcessSet, "", 0, {1});
  CHECK(contains(matches.at(0).status.message, "was removed") && matches.at(1).status.ok());
  CHECK(contains(add(matcher, 1, Kind::kAllreduce, "x", 1).at(0).status.message, "no such"));
}

TEST(ranks_are_written_as_ranges) {
  CHECK(ranks_text({4}) == "rank 4");
  CHECK(ranks_text({0, 1, 2, 5, 7, 8}) == "ranks 0-2, 5, 7-8");
}

TEST(weights_are_compared_after_step_2_and_then_ever_more_rarely) {
  Watches watches(false);
  auto due_steps = [&](int count) {
    std::vector<int> due;
    for (int step = 1; step <= count; ++step) {
      if (watches.count_step("w", 0)) due.push_back(step);
    }
    return due;
  };
  CHECK(due_steps(600) == std::vector{2, 8, 32, 128, 512});
  watches.restart_after_broadcast(0);
  CHECK(due_steps(9) == std::vector{2, 8});
  watches.restart_after_join();
  CHECK(due_steps(3) == std::vector{2});
}

TEST(a_checksum_sees_a_bit_and_a_swap_but_not_strides) {
  std::vector<int32_t> values(6000), transposed(6000);
  for (int i = 0; i < 6000; ++i) values[i] = transposed[i % 60 * 100 + i / 60] = i * i;
  Buffer plain{{DType::kInt32, {100, 60}}, reinterpret_cast<char*>(values.data()), {}};
  Buffer strided{plain, reinterpret_cast<char*>(transposed.data()), {4, 400}};
  const int64_t before = checksum(plain);
  CHECK(checksum(strided) == before);
  values[5999] ^= 1;
  CHECK(checksum(plain) != before);
  values[5999] ^= 1;
  std::swap(values[8], values[16]);
  CHECK(checksum(plain) != before);
}

}  // namespace roundel
