#include "shm/log.h"

#include <algorithm>

namespace roundel {
namespace {

constexpr size_t kCellBytes = sizeof(Cell::bytes);
// The cursor of a rank that has left: beyond any position, and no cell's stamp.
constexpr uint64_t kGone = uint64_t{1} << 63;

}  // namespace

Log::Log(const Segment& segment, int rank)
    : segment_(segment),
      rank_(rank),
      cursor_(segment.rank(rank).log_cursor),
      unfinished_(segment.seats()) {}

uint64_t Log::find_limit() const {
  uint64_t slowest = kGone;
  for (int rank = 0; rank < segment_.seats(); ++rank) {
    slowest = std::min(slowest, segment_.rank(rank).log_cursor.load());
  }
  return slowest + Segment::kCellCount;
}

size_t Log::append(std::string_view rest) {
  const uint64_t wanted = (rest.size() + kCellBytes - 1) / kCellBytes;
  uint64_t first = segment_.log_tail(), count;
  do {
    if (first + wanted > limit_) limit_ = find_limit();
    if (first >= limit_) {
      for (int rank = 0; rank < segment_.seats(); ++rank) {
        if (!has_caught_up(rank)) segment_.rank(rank).doorbell.ring();
      }
      return 0;
    }
    count = std::min(wanted, limit_ - first);
  } while (!segment_.log_tail().compare_exchange_weak(first, first + count));

  // Backwards, so that the one expensive store, of the first stamp, publishes all the cells.
  for (uint64_t i = count; i-- > 0;) {
    Cell& cell = segment_.cell(first + i);
    cell.rank = static_cast<uint16_t>(rank_);
    cell.length = static_cast<uint8_t>(rest.copy(cell.bytes, kCellBytes, i * kCellBytes));
    cell.ends_record = i + 1 == wanted;
    if (i > 0) cell.stamp.store(first + i + 1, std::memory_order_release);
  }
  segment_.cell(first).stamp = first + 1;
  return std::min<size_t>(rest.size(), count * kCellBytes);
}

bool Log::append_all(std::deque<std::string>& records) {
  bool took_any = false;
  for (; !records.empty(); records.pop_front()) {
    const size_t taken = append(records.front());
    took_any |= taken > 0;
    if (taken == records.front().size()) continue;
    records.front().erase(0, taken);
    break;
  }
  return took_any;
}

bool Log::has_unread() const {
  const uint64_t position = cursor_;
  return segment_.cell(position).stamp == position + 1;
}

std::optional<Log::Record> Log::read() {
  while (has_unread()) {
    const uint64_t position = cursor_;
    const Cell& cell = segment_.cell(position);
    const int rank = cell.rank;
    const bool ends_record = cell.ends_record;
    unfinished_[rank].append(cell.bytes, cell.length);
    cursor_.store(position + 1, std::memory_order_release);
    if (ends_record) {
      record_.swap(unfinished_[rank]);
      unfinished_[rank].clear();
      return Record{rank, record_};
    }
  }
  return std::nullopt;
}

bool Log::has_caught_up(int rank) const { return segment_.rank(rank).log_cursor >= cursor_; }

void Log::leave() { cursor_ = kGone; }

}  // namespace roundel
