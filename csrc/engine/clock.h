// Time in nanoseconds, on a clock that all processes of a host share.
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>

namespace roundel {

constexpr int64_t kMicrosecond = 1000;
constexpr int64_t kMillisecond = 1000 * kMicrosecond;
constexpr int64_t kSecond = 1000 * kMillisecond;
// Over a century, yet safe to add to a time.
constexpr int64_t kForever = std::numeric_limits<int64_t>::max() / 2;

inline int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace roundel
