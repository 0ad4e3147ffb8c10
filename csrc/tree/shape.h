// The tree in which the leaders of the hosts pass announcements. Host 0 is its root.
#pragma once

#include <optional>
#include <vector>

namespace roundel {

// 4,369 hosts are within three hops of the root.
constexpr int kFanOut = 16;

inline std::optional<int> tree_parent(int host) {
  return host > 0 ? std::optional((host - 1) / kFanOut) : std::nullopt;
}

inline std::vector<int> tree_children(int host, int host_count) {
  std::vector<int> children;
  for (int child = host * kFanOut + 1; child < host_count && tree_parent(child) == host; ++child) {
    children.push_back(child);
  }
  return children;
}

inline bool is_in_subtree(int host, int top) {
  while (host > top) host = *tree_parent(host);
  return host == top;
}

}  // namespace roundel
