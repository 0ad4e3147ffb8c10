#include "kernels/kernels.h"

#include <vector>

namespace roundel {

namespace builds {
extern const Kernels baseline, avx2, avx512;
}

namespace {

struct DTypeFacts {
  const char* name;
  size_t size;
};

constexpr DTypeFacts kDTypes[kDTypeCount] = {
    {"bool", 1},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"uint16", 2},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"longdouble", sizeof(long double)},
    {"complex64", 8},
    {"complex128", 16},
    {"clongdouble", 2 * sizeof(long double)},
};

constexpr const char* kReduceOps[kReduceOpCount] = {"Average", "Sum", "Adasum",
                                                    "Min",     "Max", "Product"};

std::vector<const Kernels*> find_usable_kernels() {
  std::vector<const Kernels*> usable;
#ifdef __x86_64__
  // Every processor with AVX2 has F16C, which older compilers can't ask about.
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    usable.push_back(&builds::avx512);
  }
  if (__builtin_cpu_supports("avx2")) usable.push_back(&builds::avx2);
#endif
  usable.insert(usable.end(), {&builds::baseline, nullptr});
  return usable;
}

}  // namespace

size_t size_of(DType dtype) { return kDTypes[static_cast<int>(dtype)].size; }
const char* name_of(DType dtype) { return kDTypes[static_cast<int>(dtype)].name; }
const char* name_of(ReduceOp op) { return kReduceOps[static_cast<int>(op)]; }
bool is_complex(DType dtype) { return dtype >= DType::kComplex64; }
bool is_real_float(DType dtype) { return dtype >= DType::kFloat16 && !is_complex(dtype); }

const Kernels* const* usable_kernels() {
  static const std::vector<const Kernels*> usable = find_usable_kernels();
  return usable.data();
}

}  // namespace roundel
