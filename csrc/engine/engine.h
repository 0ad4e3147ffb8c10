// One rank's engine. engine.cpp follows an operation from submission to its result, and driver.cpp
// says which thread does that work, and how it waits.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <unordered_set>

#include "engine/divergence.h"
#include "engine/reporter.h"
#include "engine/transport.h"
#include "shm/log.h"

namespace roundel {

// Every public function may be called from any thread.
class Engine {
 public:
  using OperationPtr = std::shared_ptr<Operation>;

  // The transport may use the segment.
  static std::shared_ptr<Engine> start(Config config, std::shared_ptr<const Segment> segment,
                                       std::unique_ptr<Transport> transport);

  // Returns at once. False means that the operation was refused, and its status says why.
  bool submit(const OperationPtr& operation);
  // Waits until the operation is done or the time is up, and works meanwhile if no thread does.
  // Returns whether it is done.
  bool wait(Operation& operation, int64_t timeout_ns = kForever);
  // Both in one, which spares the engine's thread a wake-up.
  void run(const OperationPtr& operation, int64_t timeout_ns = kForever);

  // Null for an unknown id.
  Members members(int process_set);
  // See world::count_step.
  bool count_step(const std::string& watch, int process_set);
  void start_timeline(const std::string& path, bool marks_cycles);
  void stop_timeline();

  // Takes a notice of failure, such as "rank 3 (node07) is frozen", and passes it to every rank of
  // the host. Operations fail with it as soon as they would have to wait.
  void fail(const std::string& reason);
  // Finishes what has matched so far, fails everything else on all ranks, and stops the thread.
  void shutdown();

 private:
  struct Outgoing {
    std::string record;
    size_t sent;
    int64_t due_ns;
  };
  struct Job {
    OperationPtr operation;
    Match match;
    int64_t start_ns = 0;
  };
  using Lock = std::unique_lock<std::mutex>;

  Engine(Config config, std::shared_ptr<const Segment> segment,
         std::unique_ptr<Transport> transport);

  // engine.cpp. From `refusal` on, all but `advance` and `do_chores` are called with the lock held.
  static OperationPtr make_errand(const Signature& signature);
  std::string rank_text(int rank) const;
  Announcement prepare(Request& request) const;
  bool runs_in_background(const Request& request) const;
  Status refusal(Request& request);
  void admit(const OperationPtr& operation, Announcement announcement);
  void announce(const OperationPtr& operation, Announcement announcement);
  bool pump();
  bool send();
  void receive(const Log::Record& record, bool rings_others);
  bool advance();
  void start_job(Lock& lock);
  void finish_job();
  void finish(const OperationPtr& operation, Status status);
  void close(const std::string& reason);
  void abandon();
  void do_chores(int64_t now);
  bool has_work() const;

  // driver.cpp
  bool is_inherited() const;
  bool enter(const OperationPtr& operation, std::optional<int64_t> timeout_ns);
  void wait_until(Lock& lock, Operation& operation, int64_t deadline_ns);
  void alert_driver();
  void take_role();
  void drive(Lock& lock, const Operation* awaited, int64_t deadline_ns);
  void work(const Operation* awaited, int64_t deadline_ns);
  void serve();

  const Config config_;
  const std::shared_ptr<const Segment> segment_;
  const std::unique_ptr<Transport> transport_;
  Doorbell& doorbell_;
  const int64_t started_ns_;
  const unsigned forks_at_start_;

  std::mutex mutex_;
  Log log_;
  Matcher matcher_;
  Watches watches_;
  Reporter reporter_;
  uint64_t tickets_ = 0;
  std::unordered_set<std::string> names_in_flight_;
  std::deque<Outgoing> backlog_;                          // Not yet in the log.
  std::unordered_map<uint64_t, OperationPtr> unmatched_;  // By ticket.
  std::vector<Match> matches_;
  std::deque<Job> jobs_;                 // Matched, in the order that every rank follows.
  std::vector<OperationPtr> callbacks_;  // Done, and yet to be told.
  Status closed_;                        // Once not ok, nothing more is announced or matched.
  OperationPtr last_comparison_;
  // About the latest submission: see `refusal`.
  std::string unseen_key_;
  int64_t unseen_until_ns_ = 0;
  std::atomic<bool> result_seen_{true};

  bool has_driver_ = false;
  bool is_serving_ = false;
  bool stopping_ = false;
  std::condition_variable changed_;    // An operation is done, or the role of driver is free.
  std::atomic<bool> has_news_{false};  // The driver should take the lock and look.

  // The driver's own.
  std::unique_ptr<Transfer> transfer_;  // Of the first job.
  int64_t moved_ns_ = 0;                // Kept between waits, so that a long wait spins only once.
  int64_t next_chores_ns_ = 0;
  bool has_backlog_ = false;
  bool has_callbacks_ = false;

  std::mutex shutdown_mutex_;
  std::thread thread_;
};

}  // namespace roundel
