// The transport between the ranks of one host.
#pragma once

#include "engine/transport.h"
#include "shm/segment.h"

namespace roundel {

// The segment outlives it.
std::unique_ptr<Transport> make_shared_memory_transport(const Segment& segment, int rank);

}  // namespace roundel
