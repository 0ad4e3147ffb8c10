// The part of XLA's C interface for custom calls that the handler uses, for API versions 0.1 to
// 0.4. tests/jax/test_ffi_layout.py compares it with the headers of the installed frameworks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel::ffi {

constexpr int kOldestMinorVersion = 1;
constexpr int kNewestMinorVersion = 4;

constexpr int kMetadataExtension = 1;
constexpr int kExecuteStage = 3;

enum class AttrType : int { kArray = 1, kScalar = 3, kString = 4 };

enum class Code : int {
  kUnknown = 2,
  kInvalidArgument = 3,
  kFailedPrecondition = 9,
  kAborted = 10,
  kUnimplemented = 12,
  kInternal = 13,
};

enum class DataType : int {
  kPred = 1,
  kS8 = 2,
  kS16 = 3,
  kS32 = 4,
  kS64 = 5,
  kU8 = 6,
  kU16 = 7,
  kU32 = 8,
  kU64 = 9,
  kF16 = 10,
  kF32 = 11,
  kF64 = 12,
  kC64 = 15,
  kBf16 = 16,
  kToken = 17,
  kC128 = 18,
};

struct Api;
struct Error;

struct Extension {
  size_t struct_size;
  int type;
  Extension* next;
};

struct Version {
  size_t struct_size;
  Extension* extension_start;
  int major_version;
  int minor_version;
};

struct Metadata {
  size_t struct_size;
  Version api_version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension extension_base;
  Metadata* metadata;
};

struct Buffer {
  size_t struct_size;
  Extension* extension_start;
  DataType dtype;
  void* data;
  int64_t rank;
  int64_t* dims;
};

struct ByteSpan {
  const char* ptr;
  size_t len;
};

struct Scalar {
  DataType dtype;
  void* value;
};

struct Array {
  DataType dtype;
  size_t size;
  void* data;
};

// Both the operands and the results of a call.
struct Buffers {
  size_t struct_size;
  Extension* extension_start;
  int64_t size;
  int* types;
  Buffer** items;
};

struct Attrs {
  size_t struct_size;
  Extension* extension_start;
  int64_t size;
  AttrType* types;
  ByteSpan** names;
  void** attrs;
};

struct CallFrame {
  size_t struct_size;
  Extension* extension_start;
  const Api* api;
  void* ctx;
  int stage;
  Buffers args;
  Buffers rets;
  Attrs attrs;
};

struct CreateErrorArgs {
  size_t struct_size;
  Extension* extension_start;
  const char* message;
  Code errc;
};

struct ReadErrorArgs {
  size_t struct_size;
  Extension* extension_start;
  Error* error;
  const char* message;
  Code errc;  // From version 0.4.
};

struct DestroyErrorArgs {
  size_t struct_size;
  Extension* extension_start;
  Error* error;
};

struct RegisterArgs {
  size_t struct_size;
  Extension* extension_start;
  ByteSpan name;
  ByteSpan platform;
  void* earlier_stages[3];
  Error* (*execute)(CallFrame*);
  // Later stages and the traits, whose places depend on the version. Zero means none.
  char rest[64];
};

struct GetStreamArgs {
  size_t struct_size;
  Extension* extension_start;
  void* ctx;
  void* stream;
};

struct Api {
  size_t struct_size;
  Extension* extension_start;
  Version api_version;
  const void* internal_api;
  Error* (*create_error)(CreateErrorArgs*);
  void (*read_error)(ReadErrorArgs*);
  void (*destroy_error)(DestroyErrorArgs*);
  Error* (*register_handler)(RegisterArgs*);
  Error* (*get_stream)(GetStreamArgs*);
};

}  // namespace roundel::ffi
