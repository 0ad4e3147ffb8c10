#include "shm/doorbell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

#include "engine/clock.h"

namespace roundel {
namespace {

void wait_while(std::atomic<uint32_t>& word, uint32_t value, int64_t timeout_ns) {
  if (timeout_ns <= 0) return;
  timespec timeout{timeout_ns / kSecond, timeout_ns % kSecond};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &timeout, nullptr, 0);
}

void wake(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

}  // namespace

void Doorbell::ring() { driver_ == kAbsent ? summon() : nudge(); }

void Doorbell::nudge() {
  uint32_t asleep = kAsleep;
  if (driver_ == kAsleep && driver_.compare_exchange_strong(asleep, kAwake)) wake(driver_);
}

void Doorbell::sleep(int64_t timeout_ns) { wait_while(driver_, kAsleep, timeout_ns); }

void Doorbell::await_summons(int64_t timeout_ns) {
  if (!summoned_) wait_while(summoned_, 0, timeout_ns);
  summoned_ = 0;
}

void Doorbell::summon() {
  if (!summoned_.exchange(1)) wake(summoned_);
}

}  // namespace roundel
