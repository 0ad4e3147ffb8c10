// What has ended a job.
#pragma once

#include <cstdint>
#include <string>

namespace roundel {

enum class Cause : uint8_t {
  kDeath,    // The rank's process is gone.
  kSilence,  // The rank is frozen, or its host is cut off.
  kError,    // The rank can't go on: it has no memory, or its transport has failed.
  kStall,    // The ranks wait for each other, or have waited too long. No one rank is to blame.
};
constexpr int kCauseCount = static_cast<int>(Cause::kStall) + 1;

struct Fault {
  Cause cause;
  int rank;  // -1 for a stall.
  std::string reason;
};

}  // namespace roundel
