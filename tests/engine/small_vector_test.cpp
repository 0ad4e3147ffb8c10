#include "engine/small_vector.h"

#include <random>
#include <vector>

#include "harness.h"

namespace roundel {

TEST(a_small_vector_acts_as_a_vector_on_both_sides_of_its_limit) {
  std::mt19937 random(1);
  SmallVector<int, 3> ours[2];
  std::vector<int> models[2];
  for (int step = 1; step < 20000; ++step) {
    const size_t i = random() % 2, size = random() % 8;
    SmallVector<int, 3>&mine = ours[i], &other = ours[1 - i];
    std::vector<int>&model = models[i], &other_model = models[1 - i];
    switch (random() % 7) {
      case 0:
        mine.push_back(step), model.push_back(step);
        break;
      case 1:
        mine.resize(size), model.resize(size);
        break;
      case 2:
        mine = other, model = other_model;
        break;
      case 3:
        mine = std::move(other), model = std::exchange(other_model, {});
        break;
      case 4:
        mine = SmallVector<int, 3>(mine);
        break;
      case 5:
        model.assign(size, step), mine.assign(model.begin(), model.end());
        break;
      default:
        mine.reserve(size);
    }
    CHECK(std::vector<int>(mine.begin(), mine.end()) == model);
    CHECK(std::vector<int>(other.begin(), other.end()) == other_model);
    CHECK((mine == other) == (model == other_model));
  }
}

}  // namespace roundel
