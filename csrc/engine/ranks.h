// Sets of ranks, and where ranks are.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/small_vector.h"

namespace roundel {

// The sorted ranks of a process set.
using Members = std::shared_ptr<const std::vector<int>>;

// The index of a rank among sorted ranks that include it.
size_t position_of(const std::vector<int>& ranks, int rank);

// Ranks as runs of neighbours, so that all the ranks of a job take no more room than one.
struct RankSet {
  struct Run {
    int first, end;
  };

  RankSet() = default;
  explicit RankSet(int rank) : runs{{rank, rank + 1}} {}

  size_t size() const;
  bool contains(int rank) const;
  bool includes(const RankSet& others) const;
  std::vector<int> list() const;
  void add(const RankSet& others);
  // Adds a rank above all the others.
  void append(int rank);

  SmallVector<Run, 1> runs;  // In order, with gaps between.
};

class Hosts {
 public:
  // Hosts are numbered in the order of their lowest ranks. Throws std::invalid_argument.
  Hosts(std::vector<std::string> names, std::vector<int> host_of);

  int count() const { return static_cast<int>(names_.size()); }
  int world_size() const { return static_cast<int>(host_of_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }
  int local_rank(int rank) const { return local_ranks_[rank]; }
  const std::vector<int>& ranks_on(int host) const { return ranks_[host]; }
  const std::string& name(int host) const { return names_[host]; }
  // "rank 3 (node07)"
  std::string rank_text(int rank) const;

 private:
  std::vector<std::string> names_;
  std::vector<int> host_of_, local_ranks_;
  std::vector<std::vector<int>> ranks_;
};

}  // namespace roundel
