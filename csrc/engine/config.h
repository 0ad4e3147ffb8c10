// What an engine is told when it starts.
#pragma once

#include "engine/clock.h"
#include "engine/ranks.h"

namespace roundel {

struct Config {
  int rank = 0;
  std::shared_ptr<const Hosts> hosts;
  int64_t start_timeout_ns = kForever;  // For the other ranks' engines to come up.
  int64_t hold_ns = 0;                  // Announcements wait this long for company.
  int64_t stall_warning_ns = kForever;
  int64_t stall_shutdown_ns = kForever;
  bool warns = true;
  bool log_hides_time = false;
  bool check = false;                // `roundel run --check`
  int64_t fusion_bytes = 128 << 20;  // The most that allreduces are fused to.
  int64_t silence_ns = kForever;     // A rank with no heartbeat for this long has failed.

  int host() const { return hosts->host_of(rank); }
  int local_rank() const { return hosts->local_rank(rank); }
};

}  // namespace roundel
