// Noticing that a rank of this host is gone.
#pragma once

#include "engine/config.h"
#include "shm/segment.h"

namespace roundel {

// How often to look.
constexpr int64_t kChoresNs = 50 * kMillisecond;

// Fails the job if another rank has died, or has had more than its time to start.
void look_for_deaths(const Segment& segment, const Config& config, int64_t running_ns);

}  // namespace roundel
