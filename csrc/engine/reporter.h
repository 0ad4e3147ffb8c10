// What an engine tells the user on the side: stalls, suspicious pairings, and the timeline.
#pragma once

#include <set>

#include "engine/config.h"
#include "engine/matcher.h"
#include "engine/timeline.h"

namespace roundel {

// Every rank sees every match, so rank 0 alone reports on them.
class Reporter {
 public:
  explicit Reporter(const Config& config) : config_(config) {}

  void warn(const std::string& message) const;

  void matched(const Match& match);
  void transferred(const Match& match, const char* medium, int64_t start_ns);
  // Call it often. Returns why the job must end, when a stall has lasted too long.
  std::optional<std::string> inspect(const Matcher& matcher, int64_t now);

  // Throws std::system_error.
  void start_timeline(const std::string& path, bool marks_cycles);
  void stop_timeline() { timeline_.reset(); }

 private:
  std::string stall_report(const std::vector<Matcher::Overdue>& overdue, int64_t now) const;

  const Config& config_;
  std::unique_ptr<Timeline> timeline_;
  int64_t next_stall_warning_ns_ = 0;
  std::set<std::string> reported_pairings_;
};

}  // namespace roundel
