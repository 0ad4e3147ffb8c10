#include "engine/engine.h"

#include "engine/checks.h"

namespace roundel {
namespace {

// See Engine::refusal.
constexpr int64_t kRepeatWindowNs = 5 * kMillisecond;
// More unnamed operations than any rank submits between two joins.
constexpr uint64_t kUnnamedPerJoin = uint64_t{1} << 36;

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
  announcement.ranks = RankSet(config_.rank);
  announcement.tensors.assign(request.inputs.begin(), request.inputs.end());
  // The others may work on for long, and that is no stall.
  announcement.in_background = request.kind == Kind::kLeaveGroup;
  if (request.kind == Kind::kJoin) announcement.numbers = {config_.rank};
  if (request.kind == Kind::kShare) {
    const Buffer& input = request.inputs.at(0);
    input.read(0, input.bytes(), announcement.payload.emplace(input.bytes()).data());
  }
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
  Status status = check_request(request, config_.rank, config_.hosts->world_size(),
                                matcher_.members(request.process_set));
  if (!status.ok()) return status;
  // A rank may have left after its last step, and that must not fail this rank's last step.
  if (!closed_.ok()) return runs_in_background(request) ? Status{} : closed_;
  if (request.kind == Kind::kCompareWeights) {
    request.name = watches_.comparison_name(request.name, request.process_set);
  }
  if (request.name.empty()) {
    unseen_key_.clear();
    return {};
  }
  const std::string& key = keys_.of(request);
  // Repeating a name straight away, without a look at the first result, is a mistake even when
  // the first has happened to finish. It should not pass on one run and fail on the next.
  const int64_t now = now_ns();
  const bool repeats = !result_seen_ && key == unseen_key_ && now < unseen_until_ns_;
  if (repeats || !names_in_flight_.insert(key).second) {
    return {Failure::kBadArgument,
            request.title() +
                ": this rank has an operation of that name in flight already. "
                "Wait for it, or give each operation a name of its own."};
  }
  unseen_key_ = key;
  unseen_until_ns_ = now + kRepeatWindowNs;
  return {};
}

void Engine::admit(const OperationPtr& operation, Announcement&& announcement) {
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

void Engine::announce(const OperationPtr& operation, Announcement&& announcement) {
  const Request& request = operation->request;
  static_cast<Signature&>(announcement) = request;
  if (request.name.empty()) {
    announcement.sequence = (is_group(request.process_set) ? 0 : unnamed_base_) +
                            unnamed_counts_[{request.process_set, request.counted_as()}]++;
  }
  announcement.time_ns = now_ns();
  recorder_.submitted(*operation, announcement.time_ns);
  announcement.is_patient = is_patient_ && !operation->on_done && request.route == Route::kHost &&
                            moves_data(request.kind);
  if (request.numbers) announcement.numbers = *request.numbers;
  if (request.kind == Kind::kAllreduce) announcement.numbers = transport_->places(request);
  if (moves_data(request.kind)) announcement.payload = transport_->payload(request);
  unmatched_.emplace(keys_.of(announcement), operation);
  if (backlog_.empty()) backlog_due_ns_ = announcement.time_ns + config_.hold_ns;
  backlog_.push_back(encode(announcement));
  pump();
  pass_on_work();
}

// Writes and reads the log as far as it can. Whoever writes reads on to the end, and rings the
// ranks of each match on the way. So the last writer before any match wakes those who need it.
// Between hosts only the relay's records count, and it does the ringing.
bool Engine::pump() {
  bool moved = false;
  while (closed_.ok()) {
    const bool sent = send();
    bool received = false;
    while (auto record = log_.read()) {
      receive(*record, sent && !segment_->has_relay());
      received = true;
    }
    if (received) report_progress();
    moved |= sent || received;
    if (backlog_.empty() || !(sent || received)) break;
  }
  return moved;
}

bool Engine::send() {
  if (backlog_.empty() || (config_.hold_ns && now_ns() < backlog_due_ns_)) return false;
  const bool sent = log_.append_all(backlog_);
  if (sent && segment_->has_relay()) segment_->rank(segment_->relay()).doorbell.ring();
  return sent;
}

void Engine::receive(const Log::Record& record, bool rings_others) {
  if (segment_->has_relay() && record.rank != segment_->relay()) return;
  Announcement announcement = decode(record.bytes);
  announcement.ordered_ns = segment_->has_relay() ? now_ns() : announcement.time_ns;
  if (announcement.kind == Kind::kShutdown) {
    // A rank that fails the job may leave it before this one has noticed the failure.
    const Fault fault = segment_->fault();
    close(fault.rank == announcement.rank()
              ? fault.reason
              : config_.hosts->rank_text(announcement.rank()) +
                    " has left the job. If it failed, its own error says why.");
  } else if (announcement.kind == Kind::kSeal) {
    schedule_.seal(announcement.numbers.at(0));
    has_sealed_ = false;
  } else if (announcement.kind == Kind::kTimeline) {
    announcement.sequence ? recorder_.start(announcement.sequence) : recorder_.stop();
  } else if (announcement.kind == Kind::kProbe) {
    take_probe(announcement.sequence);
  } else if (announcement.kind == Kind::kStatus) {
    return stalls_.hear(announcement);
  } else {
    matcher_.add(std::move(announcement), matches_);
    for (Match& match : matches_) accept(std::move(match), rings_others);
    return matches_.clear();
  }
  if (rings_others) segment_->ring_everyone();
}

void Engine::accept(Match&& match, bool rings_others) {
  reporter_.matched(match);
  OperationPtr mine;
  bool is_patient = false;
  for (const Announcement& part : match.parts) {
    if (part.ranks.contains(config_.rank)) {
      mine = std::move(unmatched_.extract(keys_.of(part)).mapped());
      is_patient = part.is_patient;
    } else if (rings_others) {
      Doorbell& doorbell = segment_->rank(part.rank()).doorbell;
      // Its cursor changes all the time, so looking at it is dear.
      if (doorbell.is_awake() || log_.has_caught_up(part.rank())) continue;
      part.is_patient ? doorbell.nudge() : doorbell.ring();
    }
  }
  const Announcement& first = match.parts[0];
  if (Schedule::leaves_shared_memory(match) && !match.has_everyone()) {
    if (rings_others) segment_->ring_everyone();
    if (!mine && check_membership(first, config_.rank, match.members).ok()) {
      mine = make_errand(first);
      mine->request.name.clear();
    }
  } else if (first.kind == Kind::kJoin) {
    unnamed_counts_.erase(unnamed_counts_.lower_bound({0, Kind{}}), unnamed_counts_.end());
    unnamed_base_ += kUnnamedPerJoin;
  } else if (first.kind == Kind::kRemoveProcessSet && match.status.ok()) {
    const int id = static_cast<int>(first.numbers.at(0));
    if (id != 0) {
      unnamed_counts_.erase(unnamed_counts_.lower_bound({id, Kind{}}),
                            unnamed_counts_.lower_bound({id + 1, Kind{}}));
    }
  }
  recorder_.matched(match, mine.get());
  schedule_.add(std::move(match), std::move(mine), is_patient);
}

void Engine::finish(const OperationPtr& operation, Status status) {
  if (!operation->request.name.empty()) names_in_flight_.erase(keys_.of(operation->request));
  operation->status = std::move(status);
  recorder_.finished(*operation);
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
  schedule_.seal(0);
  for (const auto& [key, operation] : unmatched_) finish(operation, closed_);
  unmatched_.clear();
  recorder_.stop();
  alert_driver();
}

bool Engine::has_work() const { return schedule_.is_ready() || has_urgent_work(); }

bool Engine::has_urgent_work() const {
  const bool can_jobs_wait = schedule_.is_patient() && closed_.ok();
  return (schedule_.is_ready() && !can_jobs_wait) || !backlog_.empty() || !callbacks_.empty() ||
         (closed_.ok() && segment_->failed());
}

Members Engine::members(int process_set) {
  if (is_inherited()) return nullptr;
  Lock lock(mutex_);
  return matcher_.members(process_set);
}

std::vector<int> Engine::awaited_ranks(int process_set) {
  if (is_inherited()) return {};
  Lock lock(mutex_);
  for (Matcher::Overdue& each : matcher_.overdue(kForever)) {
    if (each.process_set == process_set) return std::move(each.missing_ranks);
  }
  return {};
}

bool Engine::count_step(const std::string& watch, int process_set) {
  if (is_inherited()) return false;
  Lock lock(mutex_);
  return watches_.count_step(watch, process_set);
}

}  // namespace roundel
