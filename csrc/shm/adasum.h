// Adasum over a binary tree. At each level a rank blends its values with those of a partner, and
// both arrive at the same bits.
#pragma once

#include "shm/algorithms.h"

namespace roundel {

// A member that holds the value of the other half of `member`'s subtree, whose halves have `span`
// members each. `present` are the sorted members that have not joined. When the whole other half
// has, it is `member` itself.
int adasum_partner(const std::vector<int>& present, int member, size_t span);

// `a` is the lower member's. One address for both leaves the values as they are, times `factor`.
void adasum_blend(DType dtype, const char* a, const char* b, const DotProducts& dots, double factor,
                  char* out, size_t count);

// On one host, partners stream their values past each other twice: for the dot products, and to
// blend.
std::unique_ptr<Algorithm> plan_adasum(const Exchange& exchange);

}  // namespace roundel
