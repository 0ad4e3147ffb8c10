// One thread at a time is the driver, which runs the transfers. A thread that waits for a result
// takes that role if it is free. Otherwise the role falls to the engine's own thread.
#include <pthread.h>
#include <signal.h>

#include <utility>

#include "engine/engine.h"

namespace roundel {
namespace {

// A wait spins this long before it sleeps, when every rank has a core.
constexpr int64_t kSpinNs = 200 * kMicrosecond;
// How often the engine looks for dead peers and stalls, and writes the timeline.
constexpr int64_t kChoresNs = 50 * kMillisecond;
// Nobody rings when the log has room again, or when a hold is over.
constexpr int64_t kBacklogRetryNs = 250 * kMicrosecond;
// A script may end right after the step whose weights are being compared.
constexpr int64_t kLastComparisonNs = kSecond;

std::atomic<unsigned> forks{0};

unsigned count_forks() {
  [[maybe_unused]] static int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

Status not_in_job(const Request& request) {
  return {Failure::kPrecondition,
          request.title() +
              ": this process was forked from a rank, and is not part of the job. "
              "Use operations in the process that called init()."};
}

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// Signals belong to the script's threads.
template <class Body>
std::thread thread_without_signals(Body body) {
  sigset_t all, before;
  sigfillset(&all);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&all, fault);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  std::unique_ptr<sigset_t, void (*)(sigset_t*)> restore(
      &before, [](sigset_t* mask) { pthread_sigmask(SIG_SETMASK, mask, nullptr); });
  return std::thread(body);
}

}  // namespace

Engine::Engine(Config config, std::shared_ptr<const Segment> segment,
               std::unique_ptr<Transport> transport)
    : config_(std::move(config)),
      segment_(std::move(segment)),
      transport_(std::move(transport)),
      doorbell_(segment_->rank(config_.rank).doorbell),
      started_ns_(now_ns()),
      forks_at_start_(count_forks()),
      log_(*segment_, config_.rank),
      matcher_(segment_->size()),
      watches_(config_.check),
      reporter_(config_),
      thread_(thread_without_signals([this] { serve(); })) {
  // From here on the other ranks notice if this process dies.
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return is_serving_; });
}

std::shared_ptr<Engine> Engine::start(Config config, std::shared_ptr<const Segment> segment,
                                      std::unique_ptr<Transport> transport) {
  auto destroy = [](Engine* engine) {
    // A forked child has neither the thread nor the segment, and the lock may be held for good.
    if (engine->is_inherited()) return;
    engine->shutdown();
    delete engine;
  };
  return {new Engine(std::move(config), std::move(segment), std::move(transport)), destroy};
}

bool Engine::is_inherited() const { return forks != forks_at_start_; }

bool Engine::submit(const OperationPtr& operation) { return enter(operation, std::nullopt); }

void Engine::run(const OperationPtr& operation, int64_t timeout_ns) {
  enter(operation, timeout_ns);
}

bool Engine::enter(const OperationPtr& operation, std::optional<int64_t> timeout_ns) {
  if (is_inherited()) {
    operation->refuse(not_in_job(operation->request));
    return false;
  }
  Announcement announcement = prepare(operation->request);
  Lock lock(mutex_);
  if (Status status = refusal(operation->request); !status.ok()) {
    lock.unlock();
    operation->refuse(std::move(status));
    return false;
  }
  result_seen_ = timeout_ns || operation->on_done;
  // Awake before the announcement is out, so that no peer summons the engine's thread for it.
  const bool drives = timeout_ns && !has_driver_;
  if (drives) take_role();
  admit(operation, std::move(announcement));
  if (!timeout_ns) return true;
  const int64_t now = now_ns(), deadline_ns = now + *timeout_ns;
  if (drives) {
    moved_ns_ = now;
    drive(lock, operation.get(), deadline_ns);
  }
  wait_until(lock, *operation, deadline_ns);
  return true;
}

bool Engine::wait(Operation& operation, int64_t timeout_ns) {
  if (!operation.done() && is_inherited()) {
    operation.refuse(not_in_job(operation.request));
  } else if (!operation.done() && timeout_ns > 0) {
    Lock lock(mutex_);
    wait_until(lock, operation, now_ns() + timeout_ns);
  }
  if (!operation.done()) return false;
  result_seen_ = true;
  return true;
}

void Engine::wait_until(Lock& lock, Operation& operation, int64_t deadline_ns) {
  for (int64_t now; !operation.done() && (now = now_ns()) < deadline_ns;) {
    if (has_driver_) {
      operation.has_waiter_ = true;
      changed_.wait_for(lock, std::chrono::nanoseconds(std::min(deadline_ns - now, kSecond)));
    } else {
      take_role();
      drive(lock, &operation, deadline_ns);
    }
  }
}

void Engine::alert_driver() {
  has_news_ = true;
  doorbell_.ring();
}

void Engine::take_role() {
  has_driver_ = true;
  doorbell_.stay_awake();
}

// Works as the driver, and then gives the role up.
void Engine::drive(Lock& lock, const Operation* awaited, int64_t deadline_ns) {
  lock.unlock();
  work(awaited, deadline_ns);
  lock.lock();
  has_driver_ = has_callbacks_ = false;
  doorbell_.leave();
  // A peer that rang just now saw a driver awake, and left it at that.
  pump();
  // Callbacks run without the role: a framework may go straight on to its next operation.
  const std::vector<OperationPtr> finished = std::exchange(callbacks_, {});
  if (has_work()) alert_driver();
  changed_.notify_all();
  if (finished.empty()) return;
  lock.unlock();
  for (const OperationPtr& operation : finished) std::exchange(operation->on_done, nullptr)();
  lock.lock();
}

// Until the awaited operation is done. Without one, until nothing is under way.
void Engine::work(const Operation* awaited, int64_t deadline_ns) {
  const int64_t spin_ns = segment_->crowded() ? 0 : kSpinNs;
  auto has_result = [&] { return has_callbacks_ || (awaited && awaited->done_); };
  for (int64_t now = now_ns(); now < deadline_ns && !has_result(); now = now_ns()) {
    if (now >= next_chores_ns_) {
      next_chores_ns_ = now + kChoresNs * 9 / 10;
      do_chores(now);
    }
    if (advance()) {
      moved_ns_ = now;
    } else if (!awaited && !transfer_ && !has_backlog_) {
      return;
    } else if (now - moved_ns_ < spin_ns) {
      relax();
    } else {
      doorbell_.prepare_to_sleep();
      if (!advance() && !has_result()) {
        const int64_t wake_ns = has_backlog_ ? now + kBacklogRetryNs : next_chores_ns_;
        doorbell_.sleep(std::min(wake_ns, deadline_ns) - now);
      }
      doorbell_.stay_awake();
    }
  }
}

void Engine::serve() {
  pthread_setname_np(pthread_self(), "roundel");
  Lifeline& lifeline = segment_->rank(config_.rank).lifeline;
  lifeline.hold();
  {
    Lock lock(mutex_);
    is_serving_ = true;
    changed_.notify_all();
  }
  for (;;) {
    doorbell_.await_summons(kChoresNs);
    Lock lock(mutex_);
    if (!has_driver_) {
      take_role();
      drive(lock, nullptr, now_ns() + kForever);
    }
    if (stopping_ && !has_work()) break;
  }
  lifeline.release();
}

void Engine::shutdown() {
  if (is_inherited()) return;
  std::lock_guard one_at_a_time(shutdown_mutex_);
  if (!thread_.joinable()) return;
  Lock lock(mutex_);
  if (OperationPtr comparison = last_comparison_) {
    wait_until(lock, *comparison, now_ns() + kLastComparisonNs);
  }
  if (closed_.ok()) {
    Signature signature;
    signature.kind = Kind::kShutdown;
    const OperationPtr farewell = make_errand(signature);
    announce(farewell, {});
    wait_until(lock, *farewell, now_ns() + kForever);
  }
  stopping_ = true;
  lock.unlock();
  doorbell_.summon();
  thread_.join();
  stop_timeline();
}

}  // namespace roundel
