// The rules that an operation must meet: on its own rank, and then among the ranks.
#pragma once

#include "engine/announcement.h"

namespace roundel {

// `members` is null when the process set is unknown. Fills in the default splits of an alltoall,
// and clears what the kind doesn't use.
Status check_request(Request& request, int rank, int world_size, const Members& members);

// Every rank gets the same verdict. The message uses this rank's labels of the tensors, if any.
Status check_agreement(const Match& match, const std::vector<std::string>& labels = {});

// The error for an operation whose set is unknown, or lacks the rank. Otherwise it is ok.
Status check_membership(const Signature& signature, int rank, const Members& members);

}  // namespace roundel
