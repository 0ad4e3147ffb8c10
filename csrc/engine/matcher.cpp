#include "engine/matcher.h"

#include <algorithm>
#include <numeric>

#include "engine/checks.h"
#include "engine/text.h"

namespace roundel {
namespace {

void sort_by_rank(std::vector<Announcement>& parts) {
  auto is_before = [](const auto& a, const auto& b) { return a.rank() < b.rank(); };
  // Sorting moves each part, even one that is in its place.
  if (!std::is_sorted(parts.begin(), parts.end(), is_before)) {
    std::sort(parts.begin(), parts.end(), is_before);
  }
}

}  // namespace

Matcher::Matcher(const Hosts& hosts) : hosts_(hosts) {
  auto everyone = std::make_shared<std::vector<int>>(hosts.world_size());
  std::iota(everyone->begin(), everyone->end(), 0);
  process_sets_.push_back(everyone);
}

Members Matcher::members(int process_set) const {
  if (is_group(process_set)) {
    const size_t index = -1 - process_set;
    return index < groups_.size() ? groups_[index] : nullptr;
  }
  return static_cast<size_t>(process_set) < process_sets_.size() ? process_sets_[process_set]
                                                                 : nullptr;
}

void Matcher::add(Announcement&& announcement, std::vector<Match>& matches) {
  if (announcement.kind == Kind::kJoin) return join(std::move(announcement), matches);
  Members set = members(announcement.process_set);
  // The rank checked this too, but the set may have been removed since.
  if (Status status = check_membership(announcement, announcement.rank(), set); !status.ok()) {
    matches.push_back({&hosts_, set, {std::move(announcement)}, status});
    return;
  }
  if (announcement.kind == Kind::kOpenGroup) {
    const int id = open_group(announcement.numbers);
    matches.push_back({&hosts_, set, {std::move(announcement)}, {}, id});
    return;
  }
  auto [entry, is_new] = pending_.try_emplace(keys_.of(announcement));
  Pending& pending = entry->second;
  if (is_new) {
    pending = {sequence_++, set, {}, 0};
    pending.parts.reserve(std::min<size_t>(set->size(), 8));
  }
  pending.rank_count += announcement.ranks.size();
  pending.parts.push_back(std::move(announcement));
  if (is_complete(pending)) complete(entry, matches);
}

std::vector<int> Matcher::missing_ranks(const Pending& pending) const {
  RankSet accounted_for = is_group(pending.parts[0].process_set) ? RankSet{} : joined_;
  for (const Announcement& part : pending.parts) accounted_for.add(part.ranks);
  std::vector<int> missing;
  for (int rank : *pending.members) {
    if (!accounted_for.contains(rank)) missing.push_back(rank);
  }
  return missing;
}

bool Matcher::is_complete(const Pending& pending) const {
  if (pending.rank_count + joined_.size() < pending.members->size()) return false;
  return joins_.empty() || missing_ranks(pending).empty();
}

// The table's own order may differ between ranks.
template <class Choose>
std::vector<Matcher::Table::iterator> Matcher::oldest_first(Choose choose) {
  std::vector<Table::iterator> entries;
  for (auto entry = pending_.begin(); entry != pending_.end(); ++entry) {
    if (choose(entry->second)) entries.push_back(entry);
  }
  std::sort(entries.begin(), entries.end(),
            [](auto a, auto b) { return a->second.sequence < b->second.sequence; });
  return entries;
}

Match Matcher::take(Table::iterator entry) {
  Match match{&hosts_, std::move(entry->second.members), std::move(entry->second.parts), {}};
  pending_.erase(entry);
  sort_by_rank(match.parts);
  return match;
}

void Matcher::complete(Table::iterator entry, std::vector<Match>& matches) {
  Match match = take(entry);
  match.status = check_agreement(match);
  const Announcement& first = match.parts[0];
  if (match.status.ok() && first.kind == Kind::kAddProcessSet) add_process_set(match);
  if (match.status.ok() && first.kind == Kind::kRemoveProcessSet) {
    remove_process_set(static_cast<int>(first.numbers.at(0)), matches);
  }
  matches.push_back(std::move(match));
}

void Matcher::join(Announcement announcement, std::vector<Match>& matches) {
  const int last_rank = static_cast<int>(announcement.numbers.at(0));
  joined_.add(announcement.ranks);
  joins_.push_back(std::move(announcement));
  // One at a time, as removing a process set takes other entries with it.
  std::vector<std::string> keys;
  for (auto entry : oldest_first([&](const Pending& each) { return is_complete(each); })) {
    keys.push_back(entry->first);
  }
  for (const std::string& key : keys) {
    if (auto entry = pending_.find(key); entry != pending_.end()) complete(entry, matches);
  }
  if (joined_.size() < process_sets_[0]->size()) return;
  sort_by_rank(joins_);
  matches.push_back({&hosts_, process_sets_[0], std::move(joins_), {}, last_rank});
  joins_.clear();
  joined_ = {};
}

int Matcher::open_group(const std::vector<int64_t>& numbers) {
  const auto [entry, is_new] = group_ids_.emplace(numbers, -1 - static_cast<int>(groups_.size()));
  if (is_new) {
    auto ranks = std::make_shared<std::vector<int>>();
    for (size_t run = 1; run + 2 < numbers.size(); run += 3) {
      for (int64_t i = 0; i < numbers[run + 2]; ++i) {
        ranks->push_back(static_cast<int>(numbers[run] + i * numbers[run + 1]));
      }
    }
    groups_.push_back(std::move(ranks));
  }
  return entry->second;
}

void Matcher::add_process_set(Match& match) {
  const Announcement& first = match.parts[0];
  auto ranks = std::make_shared<std::vector<int>>(first.numbers.begin(), first.numbers.end());
  for (size_t id = 0; id < process_sets_.size(); ++id) {
    if (process_sets_[id] && *process_sets_[id] == *ranks) {
      match.status = {Failure::kBadArgument, first.title() + ": the set of " + ranks_text(*ranks) +
                                                 " exists already, with the id " +
                                                 std::to_string(id) + "."};
      return;
    }
  }
  auto free = std::find(process_sets_.begin(), process_sets_.end(), nullptr);
  if (free == process_sets_.end()) free = process_sets_.emplace(free);
  *free = ranks;
  match.value = static_cast<int>(free - process_sets_.begin());
}

void Matcher::remove_process_set(int id, std::vector<Match>& matches) {
  if (id == 0 || !members(id)) return;
  for (auto entry :
       oldest_first([&](const Pending& each) { return each.members == members(id); })) {
    Match& match = matches.emplace_back(take(entry));
    match.status = {Failure::kPrecondition,
                    match.parts[0].title() + ": the set was removed before all its ranks came."};
  }
  process_sets_[id] = nullptr;
}

std::vector<Matcher::Overdue> Matcher::overdue(int64_t before_ns) const {
  std::vector<Overdue> found;
  for (const auto& [key, pending] : pending_) {
    const Announcement& first =
        *std::min_element(pending.parts.begin(), pending.parts.end(),
                          [](const auto& a, const auto& b) { return a.time_ns < b.time_ns; });
    if (first.time_ns < before_ns && !first.in_background) {
      RankSet waiting;
      for (const Announcement& part : pending.parts) waiting.add(part.ranks);
      found.push_back({first.title(), first.time_ns, waiting.list(), missing_ranks(pending),
                       first.process_set});
    }
  }
  std::sort(found.begin(), found.end(),
            [](const auto& a, const auto& b) { return a.since_ns < b.since_ns; });
  return found;
}

}  // namespace roundel
