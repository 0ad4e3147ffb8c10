#include "engine/divergence.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <utility>

#include "engine/text.h"

namespace roundel {
namespace {

// Scripts may broadcast after step 1. Later comparisons come after steps 8, 32, 128, ...
constexpr int64_t kFirstStep = 2;
constexpr int64_t kStepGrowth = 4;
constexpr std::string_view kStepMark = ", step ";

std::string checksum_text(int64_t checksum) {
  char text[32];
  std::snprintf(text, sizeof text, "checksum %016" PRIx64, static_cast<uint64_t>(checksum));
  return text;
}

}  // namespace

int64_t checksum(const Buffer& buffer) {
  // Fletcher's two sums in independent lanes, which the compiler can vectorise.
  constexpr size_t kLanes = 8, kWords = 1024;
  uint64_t sums[kLanes] = {}, sums_of_sums[kLanes] = {};
  uint32_t words[kWords];
  for (size_t at = 0, bytes = buffer.bytes(); at < bytes; at += sizeof words) {
    if (bytes - at < sizeof words) std::fill_n(words, kWords, 0);
    buffer.read(at, std::min(sizeof words, bytes - at), reinterpret_cast<char*>(words));
    for (size_t i = 0; i < kWords; i += kLanes) {
      for (size_t lane = 0; lane < kLanes; ++lane)
        sums_of_sums[lane] += sums[lane] += words[i + lane];
    }
  }
  uint64_t mixed = buffer.bytes();
  for (size_t lane = 0; lane < kLanes; ++lane) {
    for (uint64_t part : {sums[lane], sums_of_sums[lane]}) {
      mixed = (mixed ^ part ^ (mixed >> 29)) * 0x9E3779B97F4A7C15;
    }
  }
  return static_cast<int64_t>(mixed);
}

std::string describe_divergence(const Match& match, const std::vector<std::string>& labels) {
  const std::vector<Announcement>& parts = match.parts;
  const size_t count = parts[0].numbers.size();
  // Ranks that train different sets of variables have nothing to compare.
  for (const Announcement& part : parts) {
    if (part.tensors != parts[0].tensors) return "";
  }
  std::vector<size_t> differing;
  for (size_t i = 0; i < count; ++i) {
    auto differs = [&](const Announcement& part) { return part.numbers[i] != parts[0].numbers[i]; };
    if (std::any_of(parts.begin(), parts.end(), differs)) differing.push_back(i);
  }
  if (differing.empty()) return "";
  const size_t first = differing[0];
  std::string text = "The ranks' weights have diverged: ";
  text += first < labels.size() ? "\"" + labels[first] + "\"" : "variable " + std::to_string(first);
  text += " differs after step " + parts[0].name.substr(parts[0].name.rfind(' ') + 1);
  if (differing.size() > 1) {
    text += ", as do " + std::to_string(differing.size() - 1) + " more of the " +
            std::to_string(count) + " variables";
  }
  text += ". " + who_said_what(match, "had", [=](const Announcement& part) {
            return checksum_text(part.numbers[first]);
          });
  return text +
         ". The usual cause is a missing broadcast of the model and the optimizer at the start, "
         "after loading a checkpoint or after join(); the next is a learning rate that differs.";
}

bool Watches::count_step(const std::string& watch, int process_set) {
  Watch& counts = find(watch, process_set);
  const int64_t step = ++counts.steps - counts.steps_at_restart;
  int64_t due = kFirstStep;
  while (due < step) due *= kStepGrowth;
  return every_step_ ? step >= kFirstStep : step == due;
}

// A rank that joins early may never use a wrapper that the others do, and its own names then lag.
// So the shared names count only the wrappers that have stepped since the last join.
void Watches::share_names(int process_set) {
  std::vector<Watch*> stepped;
  for (auto& [key, watch] : watches_) {
    if (std::get<0>(key) == process_set && watch.steps > 0) stepped.push_back(&watch);
  }
  auto count = std::count_if(stepped.begin(), stepped.end(),
                             [](const Watch* watch) { return !watch->shared_name.empty(); });
  for (Watch* watch : stepped) {
    if (watch->shared_name.empty()) watch->shared_name = "optimizer " + std::to_string(count++);
  }
}

std::string Watches::comparison_name(const std::string& watch, int process_set) {
  const Watch& counts = find(watch, process_set);
  if (counts.shared_name.empty()) share_names(process_set);
  return counts.shared_name + std::string(kStepMark) + std::to_string(counts.steps);
}

bool Watches::is_first_difference(const Signature& comparison) {
  const std::string name = comparison.name.substr(0, comparison.name.rfind(kStepMark));
  for (auto& [key, watch] : watches_) {
    if (std::get<0>(key) == comparison.process_set && watch.shared_name == name) {
      return !std::exchange(watch.has_differed, true);
    }
  }
  return true;
}

void Watches::restart_after_broadcast(int process_set) {
  for (auto& [key, watch] : watches_) {
    // A broadcast to everyone also reaches the weights of every smaller set.
    if (process_set == 0 || std::get<0>(key) == process_set) watch.steps_at_restart = watch.steps;
  }
}

void Watches::restart_after_join() {
  for (auto& [key, watch] : watches_) watch = {0, 0, "", watch.has_differed};
}

}  // namespace roundel
