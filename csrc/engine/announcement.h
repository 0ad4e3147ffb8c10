// What a rank writes to the log when it submits an operation, and what a full set of those makes.
#pragma once

#include <string_view>

#include "engine/operation.h"

namespace roundel {

struct Announcement : Signature {
  RankSet ranks;  // Between hosts, one announcement stands for all the ranks that made the same.
  int64_t time_ns = 0;         // When the first of them did.
  int64_t ordered_ns = 0;      // When it got its place in the order.
  uint64_t sequence = 0;       // Of an operation with no name.
  bool in_background = false;  // No caller waits for it, so it never counts as stalled.
  // The rank has no core to spare, so its match wakes no thread: that would only interrupt the
  // computation. The operation runs once a rank waits for it or polls it, or with the next chores.
  bool is_patient = false;
  std::vector<Layout> tensors;
  // Request::numbers, Transport::places, the checksums of weights, or the last of these ranks to
  // join.
  std::vector<int64_t> numbers;
  std::optional<std::vector<char>> payload;  // What is shared, or what Transport::payload made.

  int rank() const { return ranks.runs[0].first; }
};

// Spells what identifies an operation, without allocating. A key is valid until the next one.
class Keys {
 public:
  // For a named operation the sequence doesn't count.
  const std::string& of(const Signature& signature, uint64_t sequence = 0);
  const std::string& of(const Announcement& each) { return of(each, each.sequence); }

 private:
  std::string key_;
};

std::string encode(const Announcement& announcement);
// Records come from ranks of this job and version, so a broken one throws std::logic_error.
Announcement decode(std::string_view record);
// Equal for announcements that differ only in their ranks and times.
std::string content_of(const Announcement& announcement);

struct Match {
  const Hosts* hosts = nullptr;
  Members members;
  std::vector<Announcement> parts;  // In rank order. Members that have joined are in none.
  Status status;
  int value = 0;  // For Operation::value.

  // The index of a rank's part, or parts.size().
  size_t index_of(int rank) const;
  bool has_part(int rank) const { return index_of(rank) < parts.size(); }
  bool has_everyone() const;
  // For each member, its part or null.
  std::vector<const Announcement*> by_member() const;
};

}  // namespace roundel
