// What rank 0 does when some ranks have waited long for the others: it asks every rank where it is,
// and then warns, or ends a job that can't go on.
#pragma once

#include <map>

#include "engine/config.h"
#include "engine/matcher.h"

namespace roundel {

// A rank that can't give its stacks in this time answers without them.
int64_t stacks_patience_ns(const Config& config);

class StallInspector {
 public:
  struct Finding {
    std::optional<uint64_t> probe;  // To be announced, as the sequence of a Kind::kProbe.
    std::string warning;
    std::string failure;
  };

  // The config outlives it.
  explicit StallInspector(const Config& config) : config_(config) {}

  // Call it often.
  Finding inspect(const Matcher& matcher, int64_t now);
  // A Kind::kStatus: the stacks as its payload, and whether the ranks are stuck as its number.
  void hear(const Announcement& status);

 private:
  Finding conclude(const std::vector<Matcher::Overdue>& overdue, int64_t now);
  std::string who_waits(const std::vector<Matcher::Overdue>& overdue, int64_t now) const;
  std::string where_ranks_are() const;

  const Config& config_;
  int64_t next_probe_ns_ = 0;
  uint64_t probe_ = 0;
  std::optional<int64_t> answers_due_ns_;  // While a probe is out.
  std::map<std::string, RankSet> stacks_;
  RankSet answered_, stuck_;
  std::string last_stacks_;
};

}  // namespace roundel
