#include "engine/engine.h"

#include <stdexcept>

#include "engine/checks.h"
#include "engine/outputs.h"
#include "engine/text.h"

namespace roundel {
namespace {

// See Engine::refusal.
constexpr int64_t kRepeatWindowNs = 5 * kMillisecond;

// An operation that the engine submits for itself, and that has no outputs.
struct Errand : Operation {
  char* allocate(size_t, const Layout&) override { return nullptr; }
};

}  // namespace

Engine::OperationPtr Engine::make_errand(const Signature& signature) {
  auto errand = std::make_shared<Errand>();
  static_cast<Signature&>(errand->request) = signature;
  return errand;
}

// The slow part of an announcement, which needs no lock.
Announcement Engine::prepare(Request& request) const {
  // Its name makes a second join from the same rank a duplicate.
  if (request.kind == Kind::kJoin) request.name = "join";
  Announcement announcement;
  announcement.tensors.assign(request.inputs.begin(), request.inputs.end());
  if (request.kind == Kind::kCompareWeights) {
    for (Buffer& input : request.inputs) {
      input.simplify();
      announcement.numbers.push_back(checksum(input));
    }
  }
  return announcement;
}

bool Engine::runs_in_background(const Request& request) const {
  return request.kind == Kind::kCompareWeights && !config_.check;
}

// Reserves the name, unless it refuses.
Status Engine::refusal(Request& request) {
  Status status =
      check_request(request, config_.rank, segment_->size(), matcher_.members(request.process_set));
  if (!status.ok()) return status;
  // A rank may have left after its last step, and that must not fail this rank's last step.
  if (!closed_.ok()) return runs_in_background(request) ? Status{} : closed_;
  if (request.kind == Kind::kCompareWeights) {
    request.name = watches_.comparison_name(request.name, request.process_set);
  }
  std::string key = request.name.empty() ? "" : key_of(request);
  // Repeating a name straight away, without a look at the first result, is a mistake even when
  // the first has happened to finish. It should not pass on one run and fail on the next.
  bool repeats = key == unseen_key_ && !result_seen_ && now_ns() < unseen_until_ns_;
  if (!key.empty() && (repeats || !names_in_flight_.insert(key).second)) {
    return {Failure::kBadArgument,
            request.title() +
                ": this rank has an operation of that name in flight already. "
                "Wait for it, or give each operation a name of its own."};
  }
  unseen_key_ = std::move(key);
  unseen_until_ns_ = now_ns() + kRepeatWindowNs;
  return {};
}

void Engine::admit(const OperationPtr& operation, Announcement announcement) {
  Request& request = operation->request;
  if (request.sends_weights) watches_.restart_after_broadcast(request.process_set);
  if (!closed_.ok()) {
    finish(operation, {});
    alert_driver();
  } else if (runs_in_background(request)) {
    // The caller goes on, and an errand waits for the other ranks' checksums in its place.
    last_comparison_ = make_errand(request);
    last_comparison_->request.labels = std::move(request.labels);
    announcement.in_background = true;
    request.name.clear();
    finish(operation, {});
    announce(last_comparison_, std::move(announcement));
  } else {
    announce(operation, std::move(announcement));
  }
}

void Engine::announce(const OperationPtr& operation, Announcement announcement) {
  const Request& request = operation->request;
  static_cast<Signature&>(announcement) = request;
  announcement.ticket = ++tickets_;
  announcement.time_ns = now_ns();
  if (request.numbers) announcement.numbers = *request.numbers;
  if (moves_data(request.kind)) announcement.payload = transport_->payload(request);
  unmatched_.emplace(announcement.ticket, operation);
  backlog_.push_back({encode(announcement), 0, announcement.time_ns + config_.hold_ns});
  pump();
  if (has_work()) alert_driver();
}

// Writes and reads the log as far as it can. Whoever writes reads on to the end, and rings the
// ranks of each match on the way. So the last writer before any match wakes those who need it.
bool Engine::pump() {
  bool moved = false;
  while (closed_.ok()) {
    const bool sent = send();
    bool received = false;
    while (auto record = log_.read()) {
      receive(*record, sent);
      received = true;
    }
    moved |= sent || received;
    if (backlog_.empty() || !(sent || received)) break;
  }
  return moved;
}

bool Engine::send() {
  if (backlog_.empty() || (config_.hold_ns && now_ns() < backlog_.front().due_ns)) return false;
  bool sent_any = false;
  for (; !backlog_.empty(); backlog_.pop_front()) {
    Outgoing& next = backlog_.front();
    const size_t sent = log_.append(std::string_view(next.record).substr(next.sent));
    sent_any |= sent > 0;
    next.sent += sent;
    if (next.sent < next.record.size()) break;
  }
  return sent_any;
}

void Engine::receive(const Log::Record& record, bool rings_others) {
  Announcement announcement = decode(record.bytes);
  announcement.rank = record.rank;
  if (announcement.kind == Kind::kShutdown) {
    close(rank_text(record.rank) + " has left the job. If it failed, its own error says why.");
    if (rings_others) segment_->ring_everyone();
    return;
  }
  matcher_.add(std::move(announcement), matches_);
  for (Match& match : matches_) {
    reporter_.matched(match);
    OperationPtr mine;
    for (const Announcement& part : match.parts) {
      if (part.rank == config_.rank) {
        mine = std::move(unmatched_.extract(part.ticket).mapped());
      } else if (rings_others && !log_.has_caught_up(part.rank)) {
        segment_->rank(part.rank).doorbell.ring();
      }
    }
    if (mine) jobs_.push_back({std::move(mine), std::move(match)});
  }
  matches_.clear();
}

// One small piece of the driver's work. False when there was nothing to do but wait.
bool Engine::advance() {
  // Read first: what a peer did before it failed is then sure to be seen below.
  const bool doomed = segment_->failed();
  const auto progress = transfer_ ? transfer_->poll() : Transfer::Progress::kWaiting;
  if (progress == Transfer::Progress::kMoved) return true;
  const bool transferred = progress == Transfer::Progress::kDone;
  if (!transferred && !doomed && !has_news_ && !log_.has_unread()) return false;

  Lock lock(mutex_);
  bool moved = transferred;
  if (transferred) {
    transfer_.reset();
    reporter_.transferred(jobs_.front().match, jobs_.front().start_ns);
    finish_job();
  } else {
    moved = pump();
    if (!transfer_ && !jobs_.empty()) {
      moved = true;
      start_job(lock);
    }
  }
  if (doomed && !moved) abandon();
  has_backlog_ = !backlog_.empty();
  has_callbacks_ = !callbacks_.empty();
  has_news_ = has_backlog_ || (!transfer_ && !jobs_.empty());
  return moved;
}

void Engine::start_job(Lock& lock) {
  Job& job = jobs_.front();
  if (!job.match.status.ok() || !moves_data(job.operation->request.kind)) return finish_job();
  job.start_ns = now_ns();
  // A framework's allocator may be slow. Only the driver removes jobs, so this one stays.
  lock.unlock();
  try {
    prepare_outputs(*job.operation, job.match, config_.rank);
    transfer_ = transport_->start(job.operation->request, job.match);
  } catch (const std::exception& error) {
    // The other ranks are about to wait for this one, so this can't be an error of its own.
    fail(rank_text(config_.rank) + " could not run " + job.operation->request.title() + ": " +
         error.what() + ".");
  }
  lock.lock();
  if (!transfer_) abandon();
}

void Engine::finish_job() {
  const Job& job = jobs_.front();
  const Request& request = job.operation->request;
  Status status = job.match.status;
  if (!status.ok() && !request.labels.empty()) {
    if (Status named = check_agreement(job.match, request.labels); !named.ok()) status = named;
  }
  job.operation->value = job.match.value;
  if (request.kind == Kind::kJoin) watches_.restart_after_join();
  if (request.kind == Kind::kCompareWeights && status.ok()) {
    std::string difference = describe_divergence(job.match, request.labels);
    if (!difference.empty() && config_.check) {
      status = {Failure::kPrecondition, difference};
    } else if (!difference.empty() && watches_.is_first_difference(request) &&
               job.match.parts[0].rank == config_.rank) {
      reporter_.warn(difference);
    }
  }
  finish(job.operation, std::move(status));
  jobs_.pop_front();
}

void Engine::finish(const OperationPtr& operation, Status status) {
  if (!operation->request.name.empty()) names_in_flight_.erase(key_of(operation->request));
  operation->status = std::move(status);
  if (operation->on_done) callbacks_.push_back(operation);
  operation->done_ = true;
  if (operation->has_waiter_) changed_.notify_all();
}

// Ends the matching. What has matched already still runs.
void Engine::close(const std::string& reason) {
  if (!closed_.ok()) return;
  closed_ = {Failure::kJobEnded, "Horovod has been shut down: " + reason};
  log_.leave();
  backlog_.clear();
  for (const auto& [ticket, operation] : unmatched_) finish(operation, closed_);
  unmatched_.clear();
  alert_driver();
}

void Engine::abandon() {
  close(segment_->failure());
  transfer_.reset();
  for (const Job& job : jobs_) finish(job.operation, closed_);
  jobs_.clear();
}

void Engine::do_chores(int64_t now) {
  Lock lock(mutex_);
  pump();
  if (has_work()) has_news_ = true;
  if (auto stall = reporter_.inspect(matcher_, now); stall && closed_.ok()) fail(*stall);
  if (unmatched_.empty() && jobs_.empty()) return;
  for (int rank = 0; rank < segment_->size(); ++rank) {
    if (rank == config_.rank) continue;
    const Lifeline::State state = segment_->rank(rank).lifeline.state();
    if (state == Lifeline::kDead) {
      fail(rank_text(rank) + " has died: it crashed, was killed, or exited without cleaning up.");
    } else if (state == Lifeline::kNotStarted && now - started_ns_ > config_.start_timeout_ns) {
      fail(rank_text(rank) + " did not finish init() in time.");
    }
  }
}

bool Engine::has_work() const {
  return !jobs_.empty() || !backlog_.empty() || !callbacks_.empty() ||
         (closed_.ok() && segment_->failed());
}

void Engine::fail(const std::string& reason) {
  if (!is_inherited()) segment_->fail(reason);
}

std::string Engine::rank_text(int rank) const {
  return ranks_text({rank}) + " (" + config_.host + ")";
}

Members Engine::members(int process_set) {
  if (is_inherited()) return nullptr;
  Lock lock(mutex_);
  return matcher_.members(process_set);
}

bool Engine::count_step(const std::string& watch, int process_set) {
  if (is_inherited()) return false;
  Lock lock(mutex_);
  return watches_.count_step(watch, process_set);
}

void Engine::start_timeline(const std::string& path, bool marks_cycles) {
  if (is_inherited()) return;
  Lock lock(mutex_);
  reporter_.start_timeline(path, marks_cycles);
}

void Engine::stop_timeline() {
  if (is_inherited()) return;
  Lock lock(mutex_);
  reporter_.stop_timeline();
}

}  // namespace roundel
