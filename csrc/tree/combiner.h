// One host's part in matching. It holds the announcements of its subtree until an operation is
// ready there, and then passes equal ones up as one. It does no input or output.
//
// Holding only saves messages: the Matcher decides, and would find the same matches if everything
// went up at once. One order must be kept, though: a rank's join, shutdown or removal of a process
// set follows the rest of what it announced.
#pragma once

#include "engine/config.h"
#include "engine/matcher.h"

namespace roundel {

class Combiner {
 public:
  // The config outlives it.
  explicit Combiner(const Config& config);

  // From a rank of this host, or from a child.
  void add(Announcement announcement, int64_t now);
  // Every announcement of the order, before this host's ranks and children get it.
  void follow(Announcement ordered);
  // Passes on what has waited long, so that rank 0 can say who is missing. Call it often.
  void release_overdue(int64_t now);

  // What is to go up, oldest first. The caller empties it.
  std::vector<Announcement> ready;

 private:
  struct Entry {
    int process_set = 0;
    bool needs_joined = false;  // Ranks that have joined announce it too.
    RankSet seen;
    std::vector<Announcement> held;
    std::unordered_map<std::string, size_t> by_content;  // Indices into `held`.
    int64_t held_since_ns = 0;
  };

  void find_members_below();
  void find_members_below(int process_set);
  bool is_complete(const Entry& entry) const;
  void join(Announcement announcement, int64_t now);
  void release(Entry& entry);
  void release_all();

  const Config& config_;
  const int64_t longest_hold_ns_;
  Matcher matcher_;
  std::map<int, RankSet> members_below_;  // By process set.
  Keys keys_;
  std::unordered_map<std::string, Entry> entries_;
  RankSet joined_;
  std::optional<Announcement> held_join_;
  int64_t join_held_since_ns_ = 0;
  bool is_shut_down_ = false;
};

}  // namespace roundel
