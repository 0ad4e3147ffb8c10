#include "engine/text.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "engine/clock.h"

namespace roundel {
namespace {

constexpr size_t kMostValuesShown = 4;

}  // namespace

std::string ranks_text(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += (first ? ", " : "") + std::to_string(ranks[first]);
    if (last > first) text += "-" + std::to_string(ranks[last]);
  }
  return text;
}

std::string ranks_text(const std::vector<int>& ranks, const Hosts& hosts) {
  const int host = hosts.host_of(ranks[0]);
  auto is_there = [&](int rank) { return hosts.host_of(rank) == host; };
  const bool names_host = hosts.count() > 1 && std::all_of(ranks.begin(), ranks.end(), is_there);
  return ranks_text(ranks) + (names_host ? " (" + hosts.name(host) + ")" : "");
}

std::string number_text(double number) {
  char text[32];
  for (int digits = 6; digits <= 17; ++digits) {
    std::snprintf(text, sizeof text, "%.*g", digits, number);
    if (std::strtod(text, nullptr) == number) break;
  }
  return text;
}

std::string seconds_text(int64_t time_ns) {
  return number_text(static_cast<double>(time_ns) / kSecond) + " s";
}

std::string who_said_what(const Match& match, const char* verb,
                          const std::function<std::string(const Announcement&)>& value_of) {
  std::vector<std::pair<std::string, RankSet>> groups;
  RankSet others;
  for (const Announcement& part : match.parts) {
    std::string value = value_of(part);
    auto group = std::find_if(groups.begin(), groups.end(),
                              [&](const auto& each) { return each.first == value; });
    if (group != groups.end()) {
      group->second.add(part.ranks);
    } else if (groups.size() < kMostValuesShown) {
      groups.emplace_back(value, part.ranks);
    } else {
      others.add(part.ranks);
    }
  }
  if (others.size()) groups.emplace_back("something else", others);
  std::string text;
  for (const auto& [value, ranks] : groups) {
    text += (text.empty() ? "" : "; ") + ranks_text(ranks.list(), *match.hosts) + " " + verb + " " +
            value;
  }
  text[0] = 'R';
  return text;
}

}  // namespace roundel
