// What an engine is told when it starts.
#pragma once

#include <string>

#include "engine/clock.h"

namespace roundel {

struct Config {
  int rank = 0;
  std::string host;
  int64_t start_timeout_ns = kForever;  // For the other ranks' engines to come up.
  int64_t hold_ns = 0;                  // Announcements wait this long for company.
  int64_t stall_warning_ns = kForever;
  int64_t stall_shutdown_ns = kForever;
  bool warns = true;
  bool log_hides_time = false;
  bool check = false;  // `roundel run --check`
};

}  // namespace roundel
