#include "engine/waiters.h"

#include <algorithm>
#include <ctime>

namespace roundel {
namespace {

// Between two slices of a wait, Python runs signal handlers.
constexpr int64_t kLongestGapNs = 250 * kMillisecond;
// Waiting itself takes under 1% of a core.
constexpr int kIdlePercent = 5;

}  // namespace

Waiters::Thread& Waiters::mine() {
  thread_local const std::shared_ptr<void> life = std::make_shared<char>();
  for (Thread& thread : threads_) {
    if (!thread.life.owner_before(life) && !life.owner_before(thread.life)) return thread;
  }
  auto has_ended = [](const Thread& thread) { return thread.life.expired(); };
  threads_.erase(std::remove_if(threads_.begin(), threads_.end(), has_ended), threads_.end());
  return threads_.emplace_back(Thread{nullptr, 0, 0, life});
}

void Waiters::note_wait(const Operation& operation, int64_t now, int64_t deadline_ns) {
  Thread& thread = mine();
  if (thread.awaited != &operation || now - thread.until_ns > kLongestGapNs) thread.since_ns = now;
  thread.awaited = &operation;
  thread.until_ns = deadline_ns;
}

void Waiters::watch_cpu(int64_t now, int64_t window_ns) {
  if (now - window_start_ns_ < window_ns) return;
  timespec used;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
  const int64_t cpu_ns = used.tv_sec * kSecond + used.tv_nsec;
  if (cpu_ns - window_start_cpu_ns_ > (now - window_start_ns_) / 100 * kIdlePercent) busy_ns_ = now;
  window_start_ns_ = now;
  window_start_cpu_ns_ = cpu_ns;
}

bool Waiters::is_stuck(int64_t now, int64_t duration_ns) const {
  bool has_any = false;
  for (const Thread& thread : threads_) {
    if (thread.life.expired()) continue;
    const bool waits = thread.awaited && now - thread.until_ns < kLongestGapNs;
    if (!waits || now - thread.since_ns < duration_ns) return false;
    has_any = true;
  }
  return has_any && now - busy_ns_ >= duration_ns;
}

}  // namespace roundel
