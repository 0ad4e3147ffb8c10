#include "tree/combiner.h"

#include <algorithm>
#include <utility>

#include "tree/shape.h"

namespace roundel {
namespace {

void merge(Announcement& into, const Announcement& more) {
  into.ranks.add(more.ranks);
  into.time_ns = std::min(into.time_ns, more.time_ns);
}

}  // namespace

// Each level of the tree may hold this long, and all together must not delay a stall's report.
Combiner::Combiner(const Config& config)
    : config_(config),
      longest_hold_ns_(std::min(2 * kSecond, config.stall_warning_ns / 8)),
      matcher_(*config.hosts) {
  find_members_below();
}

void Combiner::find_members_below() {
  for (size_t id = 0; id < matcher_.process_set_count(); ++id) {
    find_members_below(static_cast<int>(id));
  }
}

void Combiner::find_members_below(int process_set) {
  RankSet& below = members_below_[process_set] = {};
  const Members members = matcher_.members(process_set);
  for (size_t i = 0; members && i < members->size(); ++i) {
    const int rank = (*members)[i];
    if (is_in_subtree(config_.hosts->host_of(rank), config_.host())) below.append(rank);
  }
}

void Combiner::add(Announcement announcement, int64_t now) {
  if (is_shut_down_) return;
  if (announcement.kind == Kind::kJoin) return join(std::move(announcement), now);
  if (announcement.kind == Kind::kShutdown) {
    release_all();
    is_shut_down_ = true;
  }
  const auto below = members_below_.find(announcement.process_set);
  if (is_shut_down_ || announcement.kind == Kind::kProbe || announcement.kind == Kind::kTimeline ||
      announcement.kind == Kind::kOpenGroup || below == members_below_.end() ||
      !below->second.includes(announcement.ranks)) {
    ready.push_back(std::move(announcement));
    return;
  }
  const bool removes_set = announcement.kind == Kind::kRemoveProcessSet;
  const auto place = entries_.try_emplace(keys_.of(announcement)).first;
  Entry& entry = place->second;
  entry.process_set = announcement.process_set;
  entry.needs_joined = announcement.kind == Kind::kStatus || is_group(announcement.process_set);
  entry.seen.add(announcement.ranks);
  if (entry.held.empty()) entry.held_since_ns = now;
  const auto [known, is_new] =
      entry.by_content.emplace(content_of(announcement), entry.held.size());
  is_new ? entry.held.push_back(std::move(announcement))
         : merge(entry.held[known->second], announcement);
  if (!is_complete(entry)) return;
  if (removes_set) {
    for (auto& [key, other] : entries_) {
      if (&other != &entry) release(other);
    }
  }
  release(entry);
  entries_.erase(place);
  if (held_join_) release_all();
}

bool Combiner::is_complete(const Entry& entry) const {
  RankSet accounted_for = entry.seen;
  if (!entry.needs_joined) accounted_for.add(joined_);
  return accounted_for.includes(members_below_.at(entry.process_set));
}

// A join waits too, until an operation needs it or no other rank here can speak for a set.
void Combiner::join(Announcement announcement, int64_t now) {
  joined_.add(announcement.ranks);
  if (held_join_) {
    merge(announcement, *held_join_);
  } else {
    join_held_since_ns_ = now;
  }
  held_join_ = std::move(announcement);
  bool is_needed = std::any_of(members_below_.begin(), members_below_.end(), [&](const auto& set) {
    return set.second.size() && joined_.includes(set.second);
  });
  for (auto place = entries_.begin(); place != entries_.end();) {
    const bool completes = is_complete(place->second);
    if (completes) release(place->second);
    place = completes ? entries_.erase(place) : std::next(place);
    is_needed |= completes;
  }
  if (is_needed) release_all();
}

void Combiner::follow(Announcement ordered) {
  if (ordered.kind == Kind::kShutdown) is_shut_down_ = true;
  if (is_shut_down_ || !is_matched(ordered.kind)) return;
  std::vector<Match> matches;
  matcher_.add(std::move(ordered), matches);
  for (const Match& match : matches) {
    const Announcement& first = match.parts[0];
    if (auto place = entries_.find(keys_.of(first)); place != entries_.end()) {
      release(place->second);
      entries_.erase(place);
    }
    if (first.kind == Kind::kJoin) joined_ = {};
    if (first.kind == Kind::kAddProcessSet || first.kind == Kind::kRemoveProcessSet) {
      find_members_below();
    }
    if (first.kind == Kind::kOpenGroup && !members_below_.count(match.value)) {
      find_members_below(match.value);
    }
    // What waits in a set that is gone fails when it comes back down, and its entry goes then.
    if (first.kind == Kind::kRemoveProcessSet) release_all();
  }
}

void Combiner::release_overdue(int64_t now) {
  if (held_join_ && now - join_held_since_ns_ > longest_hold_ns_) return release_all();
  for (auto& [key, entry] : entries_) {
    if (now - entry.held_since_ns > longest_hold_ns_) release(entry);
  }
}

void Combiner::release(Entry& entry) {
  std::move(entry.held.begin(), entry.held.end(), std::back_inserter(ready));
  entry.held.clear();
  entry.by_content.clear();
}

void Combiner::release_all() {
  for (auto& [key, entry] : entries_) release(entry);
  if (held_join_) ready.push_back(*std::exchange(held_join_, std::nullopt));
}

}  // namespace roundel
