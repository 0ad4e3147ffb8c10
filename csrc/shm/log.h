// One rank's end of the log: a ring of records that any rank appends to and every rank reads, all
// in the same order. It takes no lock, so a rank that dies can't leave one held.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "engine/clock.h"
#include "shm/segment.h"

namespace roundel {

// Only `has_unread` may be called from several threads at once.
class Log {
 public:
  // Nobody rings when the log has room again.
  static constexpr int64_t kRetryNs = 250 * kMicrosecond;

  struct Record {
    int rank;
    std::string_view bytes;  // Valid until the next read.
  };

  Log(const Segment& segment, int rank);

  // Appends as much of a record as fits, and returns the bytes taken. The rest must come next.
  // When the ring is full, the ranks that lag are rung.
  size_t append(std::string_view rest_of_record);
  // Appends what fits and takes it out of the queue. True if that was anything.
  bool append_all(std::deque<std::string>& records);

  bool has_unread() const;
  std::optional<Record> read();
  // Whether another rank has read all that this one has.
  bool has_caught_up(int rank) const;
  // Stops reading for good, without holding up the others.
  void leave();

 private:
  uint64_t find_limit() const;

  const Segment& segment_;
  const int rank_;
  std::atomic<uint64_t>& cursor_;
  uint64_t limit_ = Segment::kCellCount;  // Positions below it are known to be free.
  std::vector<std::string> unfinished_;   // By rank: the pieces of a record so far.
  std::string record_;
};

}  // namespace roundel
