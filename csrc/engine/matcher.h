// Pairs up announcements. Every rank feeds its own Matcher the same announcements in the same
// order, and so finds the same matches in the same order. It does no input or output.
#pragma once

#include <map>
#include <unordered_map>

#include "engine/announcement.h"

namespace roundel {

class Matcher {
 public:
  struct Overdue {
    std::string title;
    int64_t since_ns;
    std::vector<int> waiting_ranks, missing_ranks;
    int process_set = 0;
  };

  // The hosts outlive it and its matches.
  explicit Matcher(const Hosts& hosts);

  // Appends the matches that the announcement completes.
  void add(Announcement&& announcement, std::vector<Match>& matches);

  // Null for an unknown id.
  Members members(int process_set) const;
  // Ids are below this. Those of groups count down from -1.
  size_t process_set_count() const { return process_sets_.size(); }

  // The operations that were first announced before the given time, oldest first.
  std::vector<Overdue> overdue(int64_t before_ns) const;

 private:
  struct Pending {
    uint64_t sequence = 0;
    Members members;
    std::vector<Announcement> parts;
    size_t rank_count = 0;
  };
  using Table = std::unordered_map<std::string, Pending>;

  std::vector<int> missing_ranks(const Pending& pending) const;
  bool is_complete(const Pending& pending) const;
  template <class Choose>
  std::vector<Table::iterator> oldest_first(Choose choose);
  Match take(Table::iterator entry);
  void complete(Table::iterator entry, std::vector<Match>& matches);
  void join(Announcement announcement, std::vector<Match>& matches);
  int open_group(const std::vector<int64_t>& numbers);
  void add_process_set(Match& match);
  void remove_process_set(int id, std::vector<Match>& matches);

  const Hosts& hosts_;
  std::vector<Members> process_sets_;  // By id. A free id holds null.
  std::vector<Members> groups_;
  std::map<std::vector<int64_t>, int> group_ids_;
  Keys keys_;
  Table pending_;
  uint64_t sequence_ = 0;
  RankSet joined_;
  std::vector<Announcement> joins_;
};

}  // namespace roundel
