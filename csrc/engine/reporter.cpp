#include "engine/reporter.h"

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <map>

#include "engine/text.h"

namespace roundel {
namespace {

constexpr size_t kMostNamesPerRank = 6;
constexpr size_t kMostLines = 32;

std::string seconds_text(int64_t time_ns) {
  return number_text(static_cast<double>(time_ns) / kSecond) + " s";
}

}  // namespace

void Reporter::warn(const std::string& message) const {
  if (!config_.warns) return;
  char time_text[32] = "";
  std::tm local;
  if (std::time_t now = std::time(nullptr); !config_.log_hides_time && localtime_r(&now, &local)) {
    std::strftime(time_text, sizeof time_text, "[%F %T] ", &local);
  }
  std::fputs((time_text + ("roundel: warning: " + message) + "\n").c_str(), stderr);
}

void Reporter::matched(const Match& match) {
  if (timeline_) timeline_->negotiated(match);
  const Announcement& first = match.parts[0];
  if (!config_.check || config_.rank != 0 || !moves_data(first.kind)) return;
  auto is_unknown = [](const Announcement& part) { return part.origin.empty(); };
  auto is_same = [&](const Announcement& part) { return part.origin == first.origin; };
  if (std::any_of(match.parts.begin(), match.parts.end(), is_unknown) ||
      std::all_of(match.parts.begin(), match.parts.end(), is_same)) {
    return;
  }
  std::string lines =
      who_said_what(match, "called it at", [](const auto& part) { return part.origin; });
  if (!reported_pairings_.insert(lines).second) return;
  warn(std::string("An unnamed ") + name_of(first.kind) +
       " was paired from different source lines. " + lines +
       ". Unnamed operations pair up in sequence, so a rank that skips one mixes up all that "
       "follow. Give each a `name`.");
}

void Reporter::transferred(const Match& match, const char* medium, int64_t start_ns) {
  if (timeline_) timeline_->transferred(match, medium, start_ns, now_ns());
}

std::optional<std::string> Reporter::inspect(const Matcher& matcher, int64_t now) {
  if (timeline_ && !timeline_->flush()) {
    warn("The timeline has stopped, because " + timeline_->path + " can't be written to.");
    stop_timeline();
  }
  if (config_.rank != 0) return std::nullopt;
  if (!matcher.overdue(now - config_.stall_shutdown_ns).empty()) {
    const int64_t age_ns = std::min(config_.stall_warning_ns, config_.stall_shutdown_ns);
    return "an operation was stalled for over " + seconds_text(config_.stall_shutdown_ns) + ". " +
           stall_report(matcher.overdue(now - age_ns), now);
  }
  if (now < next_stall_warning_ns_) return std::nullopt;
  if (auto overdue = matcher.overdue(now - config_.stall_warning_ns); !overdue.empty()) {
    warn("Some ranks have waited over " + seconds_text(config_.stall_warning_ns) +
         " for the others. Every rank must submit the same operations, or call join(). " +
         stall_report(overdue, now));
    next_stall_warning_ns_ = now + config_.stall_warning_ns;
  }
  return std::nullopt;
}

std::string Reporter::stall_report(const std::vector<Matcher::Overdue>& overdue,
                                   int64_t now) const {
  std::map<int, std::vector<const Matcher::Overdue*>> owed;
  for (const Matcher::Overdue& operation : overdue) {
    for (int rank : operation.missing_ranks) owed[rank].push_back(&operation);
  }
  const Hosts& hosts = *config_.hosts;
  std::string text = "Missing ranks:";
  size_t lines = 0;
  for (const auto& [rank, operations] : owed) {
    const bool ends_job = now - operations[0]->since_ns > config_.stall_shutdown_ns;
    text += "\n" + std::to_string(rank) + (ends_job ? "!: [" : ": [");
    for (size_t i = 0; i < std::min(operations.size(), kMostNamesPerRank); ++i) {
      text += (i ? ", " : "") + operations[i]->title;
    }
    text += operations.size() > kMostNamesPerRank ? ", ...]" : "]";
    if (hosts.count() > 1) text += " on " + hosts.name(hosts.host_of(rank));
    if (++lines == kMostLines && lines < owed.size()) {
      return text + "\nand " + std::to_string(owed.size() - lines) + " more.";
    }
  }
  return text;
}

void Reporter::start_timeline(const std::string& path, bool marks_cycles) {
  if (config_.rank != 0) return;
  if (!timeline_ || timeline_->path != path) timeline_ = std::make_unique<Timeline>(path);
  timeline_->marks_cycles = marks_cycles;
}

}  // namespace roundel
