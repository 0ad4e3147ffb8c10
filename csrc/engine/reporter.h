// What an engine tells the user on the side: warnings, suspicious pairings, and the timeline.
#pragma once

#include <set>

#include "engine/config.h"
#include "engine/timeline.h"

namespace roundel {

// Every rank sees every match, so rank 0 alone reports on them.
class Reporter {
 public:
  explicit Reporter(const Config& config) : config_(config) {}

  void warn(const std::string& message) const;

  void matched(const Match& match);
  void transferred(const Match& match, const char* medium, int64_t start_ns);
  // Call it often.
  void flush();

  // Throws std::system_error.
  void start_timeline(const std::string& path, bool marks_cycles);
  void stop_timeline() { timeline_.reset(); }

 private:
  const Config& config_;
  std::unique_ptr<Timeline> timeline_;
  std::set<std::string> reported_pairings_;
};

}  // namespace roundel
