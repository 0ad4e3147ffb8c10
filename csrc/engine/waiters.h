// Whether a process can do nothing more until another rank does.
#pragma once

#include <memory>
#include <vector>

#include "engine/clock.h"

namespace roundel {

class Operation;

// Its owner guards it with a lock.
class Waiters {
 public:
  // For the calling thread. A wait may come in slices, each with its deadline.
  void note_submission() { mine().awaited = nullptr; }
  void note_wait(const Operation& operation, int64_t now, int64_t deadline_ns);
  void note_result() { mine().awaited = nullptr; }

  // Samples the process's use of the CPU. Call it often.
  void watch_cpu(int64_t now, int64_t window_ns);

  // Whether, for all that time, every live thread that has ever submitted or waited has been
  // waiting for one operation, and the process has used next to no CPU.
  bool is_stuck(int64_t now, int64_t duration_ns) const;

 private:
  struct Thread {
    const Operation* awaited = nullptr;
    int64_t since_ns = 0, until_ns = 0;
    std::weak_ptr<void> life;
  };

  Thread& mine();

  std::vector<Thread> threads_;
  int64_t window_start_ns_ = 0, window_start_cpu_ns_ = 0, busy_ns_ = now_ns();
};

}  // namespace roundel
