// The members of a process set by host, as one of them sees it. Members are positions in the set.
#pragma once

#include "engine/ranks.h"

namespace roundel {

// The first members of each host form lanes: lane 0 has the first of every host, and so on. There
// are as many as the smallest host has members. Each lane carries its share of the bytes.
struct Crew {
  Crew(const Hosts& hosts, Members members, int rank);

  size_t size() const { return members->size(); }
  const std::vector<size_t>& here() const { return by_host[host]; }

  Members members;
  std::vector<std::vector<size_t>> by_host;  // Only the hosts that have members.
  size_t host = 0;                           // An index into `by_host`.
  size_t me = 0;                             // An index into `here()`, and this rank's lane if any.
  size_t lanes = 0;
  size_t most_per_host = 0;
  std::vector<int> local_ranks;  // Of `here()`.
  Members lane_ranks;            // Null outside the lanes.
};

}  // namespace roundel
