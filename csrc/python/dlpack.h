// What Roundel uses of DLPack 1's table of C functions. tests/torch/test_dlpack_layout.py compares
// it with PyTorch's header.
#pragma once

#include <cstdint>

namespace roundel::dlpack {

constexpr const char* kCapsuleName = "dlpack_exchange_api";
constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1;

enum Code : uint8_t { kInt = 0, kFloat = 2, kBfloat = 4, kBool = 6 };

struct Version {
  uint32_t major, minor;
};

struct DataType {
  uint8_t code, bits;
  uint16_t lanes;
};

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  DataType dtype;
  int64_t* shape;
  int64_t* strides;  // In elements.
  uint64_t byte_offset;
};

struct ManagedTensor {
  Version version;
  void* context;
  void (*deleter)(ManagedTensor* self);
  uint64_t flags;
  Tensor tensor;
};

// The functions return 0, or else have set a Python exception.
struct Api {
  Version version;
  const Api* older;
  void* unused[2];
  int (*adopt)(ManagedTensor* tensor, void** object);  // Takes the tensor over.
  int (*describe)(void* object, Tensor* tensor);       // May be null.
};

}  // namespace roundel::dlpack
