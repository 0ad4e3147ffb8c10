// One rank's engine. engine.cpp follows an operation from submission to its match, and jobs.cpp on
// to its result. driver.cpp says which thread does that work, and chores.cpp watches for trouble.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <unordered_set>

#include "engine/divergence.h"
#include "engine/liveness.h"
#include "engine/reporter.h"
#include "engine/schedule.h"
#include "engine/stalls.h"
#include "engine/waiters.h"
#include "timeline/collector.h"
#include "timeline/recorder.h"
#include "tree/relay.h"

namespace roundel {

// Every public function may be called from any thread.
class Engine {
 public:
  using OperationPtr = std::shared_ptr<Operation>;

  // The transport may use the segment. In a job of several hosts, the first rank of each has
  // neighbours.
  static std::shared_ptr<Engine> start(Config config, std::shared_ptr<const Segment> segment,
                                       std::unique_ptr<Transport> transport,
                                       const Neighbours& neighbours = {});

  // Returns at once. False means that the operation was refused, and its status says why.
  bool submit(const OperationPtr& operation);
  // Waits until the operation is done or the time is up, and works meanwhile if no thread does.
  // Returns whether it is done.
  bool wait(Operation& operation, int64_t timeout_ns = kForever);
  // Whether it is done. If not, sees to it that the work begins.
  bool poll(Operation& operation);
  // Submits and waits, which spares the engine's thread a wake-up.
  void run(const OperationPtr& operation, int64_t timeout_ns = kForever);

  // Null for an unknown id.
  Members members(int process_set);
  // Those that have not come to the set's oldest unmatched operation.
  std::vector<int> awaited_ranks(int process_set);
  // See world::count_step.
  bool count_step(const std::string& watch, int process_set);
  // Rank 0's calls decide for all ranks, and its stop returns when the file is complete. With
  // `resumes`, a timeline that is at the path goes on. Throws std::system_error.
  void start_timeline(const std::string& path, bool marks_cycles, bool resumes);
  void stop_timeline();
  // Keeps the engine's own thread on one CPU. False if the kernel refuses that one.
  bool pin_thread(int cpu);

  // Passes a fault to every rank. Operations fail with it as soon as they would have to wait.
  void fail(Fault fault);
  // The first that any rank has passed. A shutdown is none.
  std::optional<Fault> fault() const;

  // For a thread that speaks for the script. It answers kStacksWanted with `give_stacks`, and
  // kEnded means that the job has failed or this rank has shut down.
  enum class Notice { kStacksWanted, kEnded };
  Notice await_notice();
  void give_stacks(const std::string& stacks);

  // Finishes what has matched so far, fails everything else on all ranks, and stops the thread.
  // Between hosts, it waits until all ranks have finished what has matched.
  void shutdown();

 private:
  struct Probe {
    uint64_t number;
    int64_t due_ns;
  };
  using Lock = std::unique_lock<std::mutex>;

  Engine(Config config, std::shared_ptr<const Segment> segment,
         std::unique_ptr<Transport> transport, const Neighbours& neighbours);

  // engine.cpp. From `refusal` on, all are called with the lock held.
  static OperationPtr make_errand(const Signature& signature);
  Announcement prepare(Request& request) const;
  bool runs_in_background(const Request& request) const;
  Status refusal(Request& request);
  void admit(const OperationPtr& operation, Announcement&& announcement);
  void announce(const OperationPtr& operation, Announcement&& announcement);
  bool pump();
  bool send();
  void receive(const Log::Record& record, bool rings_others);
  void accept(Match&& match, bool rings_others);
  void finish(const OperationPtr& operation, Status status);
  void close(const std::string& reason);
  bool has_work() const;
  bool has_urgent_work() const;

  // jobs.cpp. The first two are for the driver, and the rest need the lock.
  bool advance();
  bool is_doomed();
  void start_job(Lock& lock);
  void finish_job();
  void report_progress();
  void abandon();

  // chores.cpp. The first is for the driver, and the rest need the lock.
  void do_chores(int64_t now);
  void inspect_stalls(int64_t now);
  void warn_of_stuck_transfer(int64_t now);
  void take_probe(uint64_t number);
  void answer_probe(const std::string& stacks);
  void post(Kind kind, uint64_t sequence, Announcement announcement);

  // timeline.cpp. These need the timeline's lock, and not the engine's.
  void close_timeline();
  void announce_timeline(uint32_t number);

  // driver.cpp
  bool is_inherited() const;
  bool enter(const OperationPtr& operation, std::optional<int64_t> timeout_ns);
  void wait_until(Lock& lock, Operation& operation, int64_t deadline_ns);
  void alert_driver();
  void pass_on_work();
  void take_role();
  void drive(Lock& lock, const Operation* awaited, int64_t deadline_ns);
  void work(const Operation* awaited, int64_t deadline_ns);
  void serve();
  void await_other_hosts(Lock& lock);

  const Config config_;
  const std::shared_ptr<const Segment> segment_;
  const std::unique_ptr<Transport> transport_;
  Doorbell& doorbell_;
  const int64_t started_ns_;
  const unsigned forks_at_start_;
  const bool is_patient_;  // See Announcement.

  std::mutex mutex_;
  Log log_;
  Matcher matcher_;
  Watches watches_;
  Reporter reporter_;
  timeline::Recorder recorder_{*segment_, config_.local_rank()};
  // Operations with no name are counted by process set and kind, from a new base after each join.
  std::map<std::pair<int, Kind>, uint64_t> unnamed_counts_;
  uint64_t unnamed_base_ = 0;
  Keys keys_;
  std::unordered_set<std::string> names_in_flight_;
  std::deque<std::string> backlog_;  // Not yet in the log.
  int64_t backlog_due_ns_ = 0;
  std::unordered_map<std::string, OperationPtr> unmatched_;  // By key.
  std::vector<Match> matches_;
  Schedule schedule_;
  bool has_sealed_ = false;              // This rank's seal is on its way.
  std::vector<OperationPtr> callbacks_;  // Done, and yet to be told.
  Status closed_;                        // Once not ok, nothing more is announced or matched.
  OperationPtr last_comparison_;
  // About the latest submission: see `refusal`.
  std::string unseen_key_;
  int64_t unseen_until_ns_ = 0;
  std::atomic<bool> result_seen_{true};

  StallInspector stalls_;
  Waiters waiters_;
  std::optional<Probe> probe_;  // Yet to be answered.
  bool wants_stacks_ = false;
  bool is_abandoned_ = false;
  std::condition_variable noticed_;

  bool has_driver_ = false;
  bool is_serving_ = false;
  bool stopping_ = false;
  std::condition_variable changed_;    // An operation is done, or the role of driver is free.
  std::atomic<bool> has_news_{false};  // The driver should take the lock and look.

  // The driver's own.
  std::optional<Fusion> fusion_;
  std::unique_ptr<Transfer> transfer_;  // Of the first jobs.
  int64_t transfer_started_ns_ = 0, transfer_quiet_since_ns_ = 0;
  bool transfer_has_moved_ = false;  // Since the last chores.
  int64_t doomed_ns_ = kForever;     // When a transfer first met the job's failure.
  int64_t moved_ns_ = 0;             // Kept between waits, so that a long wait spins only once.
  int64_t next_chores_ns_ = 0;
  bool has_backlog_ = false;
  bool has_callbacks_ = false;

  std::mutex timeline_mutex_;
  uint32_t timelines_ = 0;
  timeline::Inbox inbox_;
  std::unique_ptr<timeline::Collector> collector_;

  std::mutex shutdown_mutex_;
  std::optional<Heart> heart_;
  std::unique_ptr<Relay> relay_;
  std::thread thread_;
};

}  // namespace roundel
