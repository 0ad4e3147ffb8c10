#include "engine/schedule.h"

#include <algorithm>
#include <tuple>

namespace roundel {
namespace {

bool is_fusable(const Match& match) {
  const Announcement& first = match.parts[0];
  return Schedule::leaves_shared_memory(match) && first.kind == Kind::kAllreduce &&
         first.op != ReduceOp::kAdasum && match.has_everyone();
}

auto arguments_of(const Signature& each) {
  return std::tie(each.process_set, each.route, each.op, each.prescale, each.postscale);
}

template <class T>
void extend(std::vector<T>& list, const std::vector<T>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

}  // namespace

bool Schedule::leaves_shared_memory(const Match& match) {
  const Announcement& first = match.parts[0];
  return (match.hosts->count() > 1 || first.route != Route::kHost) && match.status.ok() &&
         moves_data(first.kind);
}

void Schedule::add(Match&& match, std::shared_ptr<Operation> operation, bool is_patient) {
  const bool fusable = is_fusable(match);
  const bool fuses = fusable && fusable_ && arguments_of(*fusable_) == arguments_of(match.parts[0]);
  fusable_.reset();
  if (fusable) fusable_.emplace(match.parts[0]);
  if (!operation) return;
  jobs_.push_back({std::move(operation), std::move(match), seals_, fusable, fuses, is_patient});
  impatient_jobs_ += !is_patient;
}

void Schedule::pop() {
  impatient_jobs_ -= !front().is_patient;
  jobs_.pop_front();
}

void Schedule::seal(size_t fusion_bytes) {
  size_t fused_bytes = 0;
  auto is_sealed = [&](const Job& job) { return job.batch < seals_; };
  for (auto job = std::partition_point(jobs_.begin(), jobs_.end(), is_sealed); job != jobs_.end();
       ++job) {
    size_t bytes = 0;
    for (const Layout& tensor : job->match.parts[0].tensors) bytes += tensor.bytes();
    if (fused_bytes + bytes > fusion_bytes) job->fuses_with_previous = false;
    fused_bytes = bytes + (job->fuses_with_previous ? fused_bytes : 0);
  }
  fusable_.reset();
  ++seals_;
}

std::vector<const Schedule::Job*> Schedule::next() const {
  std::vector<const Job*> jobs{&front()};
  while (jobs.size() < jobs_.size() && jobs_[jobs.size()].fuses_with_previous) {
    jobs.push_back(&jobs_[jobs.size()]);
  }
  return jobs;
}

Fusion::Fusion(const std::vector<const Schedule::Job*>& jobs) : match(jobs[0]->match) {
  static_cast<Signature&>(request) = match.parts[0];
  for (const Schedule::Job* job : jobs) {
    extend(request.inputs, job->operation->request.inputs);
    extend(request.outputs, job->operation->request.outputs);
  }
  for (Announcement& part : match.parts) {
    part.tensors.assign(request.inputs.begin(), request.inputs.end());
  }
}

}  // namespace roundel
