#include "hosts/crew.h"

#include <algorithm>
#include <map>

namespace roundel {

Crew::Crew(const Hosts& hosts, Members set, int rank) : members(std::move(set)), lanes(size()) {
  std::map<int, std::vector<size_t>> sorted;
  for (size_t member = 0; member < size(); ++member) {
    sorted[hosts.host_of((*members)[member])].push_back(member);
  }
  for (auto& [number, theirs] : sorted) {
    if (number == hosts.host_of(rank)) host = by_host.size();
    lanes = std::min(lanes, theirs.size());
    most_per_host = std::max(most_per_host, theirs.size());
    by_host.push_back(std::move(theirs));
  }
  for (size_t member : here()) local_ranks.push_back(hosts.local_rank((*members)[member]));
  me = position_of(local_ranks, hosts.local_rank(rank));
  if (me >= lanes) return;
  auto lane = std::make_shared<std::vector<int>>();
  for (const std::vector<size_t>& theirs : by_host) lane->push_back((*members)[theirs[me]]);
  lane_ranks = lane;
}

}  // namespace roundel
