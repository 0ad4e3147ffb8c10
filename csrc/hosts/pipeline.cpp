#include "hosts/pipeline.h"

namespace roundel {
namespace {

bool is_crossing(const Round* round) { return round && round->parcel && !round->parcel->finished; }

}  // namespace

Transfer::Progress Pipeline::poll() {
  if (steps_) {
    const Progress progress = steps_->poll();
    if (progress != Progress::kDone) return progress;
    steps_.reset();
  } else if (!plan_ || turn_ == round_count_ + 2) {
    plan_ = plans_();
    if (!plan_) return Progress::kDone;
    round_count_ = (plan_->part_count() + crew_.lanes - 1) / crew_.lanes;
    turn_ = 0;
  } else if (!take_stage()) {
    return Progress::kWaiting;
  }
  return Progress::kMoved;
}

bool Pipeline::take_stage() {
  Round *newest = round(0), *middle = round(1), *oldest = round(2);
  switch (stage_) {
    case Stage::kCollect:
      if (!newest) break;
      newest->first_part = turn_ * crew_.lanes;
      newest->lanes = std::min(crew_.lanes, plan_->part_count() - newest->first_part);
      run_on_host(plan_->collect(*newest));
      break;
    case Stage::kPost:
      if (newest && newest->parcel) mailbox_.post(newest->parcel);
      break;
    case Stage::kDeliver:
      if (is_crossing(oldest)) return false;
      if (oldest) run_on_host(plan_->deliver(*oldest));
      break;
    case Stage::kCombine:
      if (oldest) oldest->parcel.reset();
      if (is_crossing(middle)) return false;
      if (middle && middle->parcel && plan_->combine(*middle)) mailbox_.post(middle->parcel);
      ++turn_;
      stage_ = Stage::kCollect;
      return true;
  }
  stage_ = static_cast<Stage>(static_cast<int>(stage_) + 1);
  return true;
}

Round* Pipeline::round(size_t turns_ago) {
  const size_t number = turn_ - turns_ago;
  return turn_ >= turns_ago && number < round_count_ ? &rounds_[number % 3] : nullptr;
}

void Pipeline::run_on_host(std::unique_ptr<Algorithm> algorithm) {
  if (algorithm) steps_ = on_host_.run(crew_.local_ranks, std::move(algorithm));
}

}  // namespace roundel
