// The memory that the ranks of a host share. It starts as all zeros, so no rank has to set it up.
#pragma once

#include <pthread.h>

#include <atomic>
#include <optional>
#include <string>

#include "engine/fault.h"
#include "shm/doorbell.h"

namespace roundel {

// Two cache lines, because processors fetch them in pairs.
constexpr size_t kLineBytes = 128;

// Tells the other ranks at once, and without a heartbeat, when this process ends in any way: the
// kernel marks a robust mutex whose holder has died.
class Lifeline {
 public:
  enum State : uint32_t { kNotStarted, kHeld, kReleased, kDead };

  // From one thread, which lives as long as the engine runs.
  void hold();
  void release();

  State state();

 private:
  std::atomic<State> state_;
  pthread_mutex_t mutex_;
};

// See timeline::Ring.
struct RingState {
  alignas(kLineBytes) std::atomic<uint64_t> written;
  alignas(kLineBytes) std::atomic<uint64_t> taken;
  std::atomic<uint64_t> lost;
  std::atomic<uint32_t> ended;
};

struct RankState {
  alignas(kLineBytes) Doorbell doorbell;
  alignas(kLineBytes) std::atomic<uint64_t> log_cursor;
  std::atomic<uint64_t> batches_finished;  // For the relay.
  std::atomic<bool> has_drained;  // The job is shut down, and no transfer is left on this rank.
  alignas(kLineBytes) Lifeline lifeline;
  std::atomic<uint64_t> beats;
  RingState ring;
};

// A piece of a record in the Log.
struct alignas(kLineBytes) Cell {
  std::atomic<uint64_t> stamp;  // The cell's position plus one, once it is written.
  uint16_t rank;
  uint8_t length;
  bool ends_record;
  char bytes[kLineBytes - 12];
};

class Segment {
 public:
  static constexpr size_t kCellCount = 8192;
  static constexpr size_t kRingBytes = 2 << 20;

  // Sizes and maps the file. All ranks of the host pass the same numbers. Ranks here are local
  // ranks. Throws std::system_error.
  Segment(int fd, int size, int cores, bool has_relay = false);
  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  // Takes the rank's pages now, near its cores, so that a lack of memory is an error and not a
  // SIGBUS later on. Throws std::system_error.
  void reserve(int fd, int rank) const;

  size_t bytes() const { return bytes_; }
  // What the ranks have taken of the file beyond those. See Commons.
  std::atomic<uint64_t>& commons_bytes() const { return header_->commons_bytes; }

  int size() const { return size_; }
  // In a job of several hosts, the relay reads and writes the log as one more rank.
  bool has_relay() const { return seats_ > size_; }
  int relay() const { return size_; }
  int seats() const { return seats_; }
  // Whether ranks have to take turns on the cores.
  bool crowded() const { return crowded_; }
  // Whether an engine's thread may find a core beside its rank's.
  bool has_spare_cores() const { return has_spare_cores_; }

  RankState& rank(int rank) const { return ranks_[rank]; }
  void ring_everyone() const;

  std::atomic<uint64_t>& log_tail() const { return header_->log_tail; }
  Cell& cell(uint64_t position) const { return cells_[position % kCellCount]; }

  // How many steps `writer` has finished in transfers that included `reader`.
  std::atomic<uint32_t>& arrivals(int writer, int reader) const {
    return arrivals_[writer * arrivals_per_row_ + reader];
  }
  size_t slot_bytes() const { return slot_bytes_; }
  // Steps alternate between a rank's two slots.
  char* slot(int rank, size_t step) const { return slots_ + (2 * rank + step % 2) * slot_bytes_; }

  // For the timeline. It takes no memory until one starts.
  char* ring(int rank) const { return rings_ + rank * kRingBytes; }

  // The relay wants to be rung when rank 0 finishes a batch.
  std::atomic<bool>& relay_waits() const { return header_->relay_waits; }
  // The job is shut down, and no transfer is left on any host.
  std::atomic<bool>& all_drained() const { return header_->all_drained; }

  // Ends the job for every rank. The first fault stands.
  void fail(const Fault& fault) const;
  bool failed() const { return header_->failed; }
  Fault fault() const;

 private:
  struct Header {
    alignas(kLineBytes) std::atomic<uint64_t> log_tail;
    alignas(kLineBytes) std::atomic<bool> failed;
    std::atomic<bool> failure_claimed, relay_waits, all_drained;
    std::atomic<uint64_t> commons_bytes;
    Cause cause;
    int culprit;
    char reason[32 << 10];
  };

  const int size_, seats_;
  const bool crowded_, has_spare_cores_;
  const size_t slot_bytes_, arrivals_per_row_;
  size_t bytes_;
  Header* header_;
  RankState* ranks_;
  std::atomic<uint32_t>* arrivals_;
  Cell* cells_;
  char* slots_;
  char* rings_;
};

}  // namespace roundel
