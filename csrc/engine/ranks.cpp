#include "engine/ranks.h"

#include <algorithm>
#include <stdexcept>

namespace roundel {
namespace {

bool covers(const decltype(RankSet::runs)& runs, RankSet::Run wanted) {
  auto run = std::partition_point(runs.begin(), runs.end(),
                                  [=](const RankSet::Run& each) { return each.end < wanted.end; });
  return run != runs.end() && run->first <= wanted.first;
}

}  // namespace

size_t position_of(const std::vector<int>& ranks, int rank) {
  return std::lower_bound(ranks.begin(), ranks.end(), rank) - ranks.begin();
}

size_t RankSet::size() const {
  size_t size = 0;
  for (const Run& run : runs) size += run.end - run.first;
  return size;
}

bool RankSet::contains(int rank) const { return covers(runs, {rank, rank + 1}); }

bool RankSet::includes(const RankSet& others) const {
  return std::all_of(others.runs.begin(), others.runs.end(),
                     [&](const Run& run) { return covers(runs, run); });
}

std::vector<int> RankSet::list() const {
  std::vector<int> ranks;
  for (const Run& run : runs) {
    for (int rank = run.first; rank < run.end; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

void RankSet::add(const RankSet& others) {
  std::vector<Run> all(runs.size() + others.runs.size());
  std::merge(runs.begin(), runs.end(), others.runs.begin(), others.runs.end(), all.begin(),
             [](const Run& a, const Run& b) { return a.first < b.first; });
  runs.clear();
  for (const Run& run : all) {
    if (runs.empty() || runs.back().end < run.first) runs.push_back(run);
    runs.back().end = std::max(runs.back().end, run.end);
  }
}

void RankSet::append(int rank) {
  if (runs.empty() || runs.back().end < rank) runs.push_back({rank, rank});
  ++runs.back().end;
}

Hosts::Hosts(std::vector<std::string> names, std::vector<int> host_of)
    : names_(std::move(names)), host_of_(std::move(host_of)) {
  for (int rank = 0; rank < world_size(); ++rank) {
    const size_t host = host_of_[rank];
    if (host > ranks_.size()) throw std::invalid_argument("The hosts are out of order.");
    if (host == ranks_.size()) ranks_.emplace_back();
    local_ranks_.push_back(static_cast<int>(ranks_[host].size()));
    ranks_[host].push_back(rank);
  }
  if (ranks_.size() != names_.size()) throw std::invalid_argument("Each host needs one name.");
}

std::string Hosts::rank_text(int rank) const {
  return "rank " + std::to_string(rank) + " (" + name(host_of(rank)) + ")";
}

}  // namespace roundel
