// When to compare the ranks' weights, and what to say when they differ.
#pragma once

#include <map>
#include <tuple>

#include "engine/announcement.h"

namespace roundel {

// Depends on the bits and their order, and not on the strides.
int64_t checksum(const Buffer& buffer);

// The message for a matched comparison of weights with these labels. Empty when the ranks agree.
std::string describe_divergence(const Match& match, const std::vector<std::string>& labels);

// The step counts of this rank's optimizer wrappers.
class Watches {
 public:
  explicit Watches(bool every_step) : every_step_(every_step) {}

  // Whether the weights are to be compared after this step.
  bool count_step(const std::string& watch, int process_set);
  // A name under which only comparisons of the same step of the same wrapper can meet.
  std::string comparison_name(const std::string& watch, int process_set);
  // True the first time that it is asked about a comparison of a wrapper.
  bool is_first_difference(const Signature& comparison);

  void restart_after_broadcast(int process_set);
  void restart_after_join();

 private:
  struct Watch {
    int64_t steps = 0;  // Since the last join, when the ranks last had the same count.
    int64_t steps_at_restart = 0;
    std::string shared_name;  // Empty until the first comparison since the last join.
    bool has_differed = false;
  };
  // Names count up as a rank first uses its wrappers, so a shorter one is older.
  using Key = std::tuple<int, size_t, std::string>;

  Watch& find(const std::string& watch, int process_set) {
    return watches_[{process_set, watch.size(), watch}];
  }
  void share_names(int process_set);

  const bool every_step_;
  std::map<Key, Watch> watches_;
};

}  // namespace roundel
