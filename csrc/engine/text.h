// Pieces of messages.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/announcement.h"

namespace roundel {

// "rank 3", or "ranks 0-2, 5". The ranks are sorted.
std::string ranks_text(const std::vector<int>& ranks);
// In a job of several hosts, ranks that are all on one are given with its name.
std::string ranks_text(const std::vector<int>& ranks, const Hosts& hosts);

// The shortest text that tells this number from every other.
std::string number_text(double number);

std::string seconds_text(int64_t time_ns);

// "Ranks 0-2 sent (3, 4); rank 3 (node07) sent (3, 5)", with "sent" as the verb.
std::string who_said_what(const Match& match, const char* verb,
                          const std::function<std::string(const Announcement&)>& value_of);

}  // namespace roundel
