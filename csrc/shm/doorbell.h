// How a rank is told that there is work, at the cost of a system call only when it sleeps.
//
// At most one thread of a rank drives its engine at a time. That driver looks for work again after
// each change of state, and a ringer publishes the work before it rings, so no ring is lost.
#pragma once

#include <atomic>
#include <cstdint>

namespace roundel {

// Lives in shared memory, where all zeros means "no driver".
class Doorbell {
 public:
  // For anyone: wakes the driver, or summons the engine's thread when there is none.
  void ring();
  // For anyone: wakes the driver, if there is one.
  void nudge();
  bool is_awake() const { return driver_ == kAwake; }
  void summon_if_absent() {
    if (driver_ == kAbsent) summon();
  }

  // For the driver.
  void stay_awake() { driver_ = kAwake; }
  void prepare_to_sleep() { driver_ = kAsleep; }
  void sleep(int64_t timeout_ns);
  void leave() { driver_ = kAbsent; }

  // For the engine's thread.
  void await_summons(int64_t timeout_ns);
  void summon();

 private:
  enum : uint32_t { kAbsent, kAwake, kAsleep };

  std::atomic<uint32_t> driver_;
  std::atomic<uint32_t> summoned_;
};

}  // namespace roundel
