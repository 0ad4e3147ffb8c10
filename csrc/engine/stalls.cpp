#include "engine/stalls.h"

#include <algorithm>
#include <utility>

#include "engine/text.h"

namespace roundel {
namespace {

constexpr size_t kMostNames = 6;
constexpr size_t kMostRanks = 32;
constexpr size_t kMostStacks = 8;

std::string capitalised(std::string text) {
  text[0] = static_cast<char>(text[0] - 'a' + 'A');
  return text;
}

}  // namespace

int64_t stacks_patience_ns(const Config& config) {
  return std::min(2 * kSecond, config.stall_warning_ns / 2);
}

StallInspector::Finding StallInspector::inspect(const Matcher& matcher, int64_t now) {
  if (!matcher.overdue(now - config_.stall_shutdown_ns).empty()) {
    const int64_t age_ns = std::min(config_.stall_warning_ns, config_.stall_shutdown_ns);
    return {{},
            "",
            "an operation was stalled for over " + seconds_text(config_.stall_shutdown_ns) + ".\n" +
                who_waits(matcher.overdue(now - age_ns), now)};
  }
  const bool has_all_answers = answered_.size() == static_cast<size_t>(config_.hosts->world_size());
  if (answers_due_ns_ ? now < *answers_due_ns_ && !has_all_answers : now < next_probe_ns_)
    return {};
  const bool was_out = std::exchange(answers_due_ns_, std::nullopt).has_value();
  if (matcher.overdue(now - config_.stall_warning_ns).empty()) return {};
  // The younger operations show what the missing ranks wait for instead.
  if (was_out) return conclude(matcher.overdue(now - config_.stall_warning_ns / 2), now);
  stacks_.clear();
  answered_ = stuck_ = {};
  // Answers may also be held on their way up the tree.
  answers_due_ns_ = now + 4 * stacks_patience_ns(config_);
  next_probe_ns_ = now + config_.stall_warning_ns;
  return {++probe_, "", ""};
}

void StallInspector::hear(const Announcement& status) {
  if (status.sequence != probe_ || !answers_due_ns_) return;
  answered_.add(status.ranks);
  if (status.numbers.at(0)) stuck_.add(status.ranks);
  stacks_[{status.payload->begin(), status.payload->end()}].add(status.ranks);
}

StallInspector::Finding StallInspector::conclude(const std::vector<Matcher::Overdue>& overdue,
                                                 int64_t now) {
  const std::string advice = " Every rank must submit the same operations, or call join().\n";
  const std::string stacks = where_ranks_are();
  if (stuck_.size() == static_cast<size_t>(config_.hosts->world_size())) {
    return {{},
            "",
            "the ranks are in a deadlock: each waits for an operation that another has not "
            "submitted." +
                advice + who_waits(overdue, now) + stacks};
  }
  const bool is_news = std::exchange(last_stacks_, stacks) != stacks;
  return {{},
          "Some ranks have waited over " + seconds_text(config_.stall_warning_ns) +
              " for the others." + advice + who_waits(overdue, now) +
              (is_news ? stacks : "\nThe ranks are where they were at the last warning."),
          ""};
}

std::string StallInspector::who_waits(const std::vector<Matcher::Overdue>& overdue,
                                      int64_t now) const {
  const Hosts& hosts = *config_.hosts;
  std::string text;
  std::map<int, std::vector<const Matcher::Overdue*>> owed;
  for (size_t i = 0; i < overdue.size(); ++i) {
    const Matcher::Overdue& operation = overdue[i];
    for (int rank : operation.missing_ranks) owed[rank].push_back(&operation);
    if (i == kMostNames) text += "And " + std::to_string(overdue.size() - i) + " more.\n";
    if (i >= kMostNames) continue;
    text += operation.title + ": " + ranks_text(operation.waiting_ranks, hosts) +
            (operation.waiting_ranks.size() == 1 ? " waits for " : " wait for ") +
            ranks_text(operation.missing_ranks, hosts) + ".\n";
  }
  text += "Missing ranks:";
  size_t lines = 0;
  for (const auto& [rank, operations] : owed) {
    if (lines++ == kMostRanks) {
      return text + "\nAnd " + std::to_string(owed.size() - kMostRanks) + " more.";
    }
    const bool ends_job = now - operations[0]->since_ns > config_.stall_shutdown_ns;
    text += "\n" + std::to_string(rank) + (ends_job ? "!: [" : ": [");
    for (size_t i = 0; i < std::min(operations.size(), kMostNames); ++i) {
      text += (i ? ", " : "") + operations[i]->title;
    }
    text += operations.size() > kMostNames ? ", ...]" : "]";
  }
  return text;
}

std::string StallInspector::where_ranks_are() const {
  std::vector<std::pair<std::string, RankSet>> groups(stacks_.begin(), stacks_.end());
  // The odd ones out come first.
  std::sort(groups.begin(), groups.end(), [](const auto& a, const auto& b) {
    return std::pair(a.second.size(), a.second.runs[0].first) <
           std::pair(b.second.size(), b.second.runs[0].first);
  });
  std::string text;
  for (size_t i = 0; i < std::min(groups.size(), kMostStacks); ++i) {
    const auto& [stack, ranks] = groups[i];
    text += "\n" + capitalised(ranks_text(ranks.list(), *config_.hosts)) +
            (stack.empty() ? ": busy outside Python, with the GIL held." : ":\n" + stack);
  }
  if (groups.size() > kMostStacks) {
    text += "\nAnd " + std::to_string(groups.size() - kMostStacks) + " more stacks.";
  }
  std::vector<int> silent;
  for (int rank = 0; rank < config_.hosts->world_size(); ++rank) {
    if (!answered_.contains(rank)) silent.push_back(rank);
  }
  if (silent.empty()) return text;
  return text + "\n" + capitalised(ranks_text(silent, *config_.hosts)) + ": no answer.";
}

}  // namespace roundel
