#include "engine/deaths.h"

namespace roundel {

void look_for_deaths(const Segment& segment, const Config& config, int64_t running_ns) {
  for (int rank : config.hosts->ranks_on(config.host())) {
    const int local_rank = config.hosts->local_rank(rank);
    RankState& peer = segment.rank(local_rank);
    // Nobody needs a rank that has drained, unless it runs the relay.
    if (rank == config.rank || (peer.has_drained && local_rank != 0)) continue;
    const Lifeline::State state = peer.lifeline.state();
    if (state == Lifeline::kDead) {
      segment.fail(config.hosts->rank_text(rank) +
                   " has died: it crashed, was killed, or exited without cleaning up.");
    } else if (state == Lifeline::kNotStarted && running_ns > config.start_timeout_ns) {
      segment.fail(config.hosts->rank_text(rank) + " did not finish init() in time.");
    }
  }
}

}  // namespace roundel
