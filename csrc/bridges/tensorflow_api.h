// The part of TensorFlow's C API that the bridge calls. It is declared here, so that nothing of
// TensorFlow is needed to build; tests/tensorflow/test_c_api.py compares it with the real headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel::tf {

struct Construction;
struct Context;
struct Done;
struct KernelBuilder;
struct OpBuilder;
struct ShapeContext;
struct ShapeHandle;
struct StatusHandle;
struct Tensor;

struct StringView {
  const char* data;
  size_t len;
};

// Our name, TensorFlow's name after "TF_", and the value.
#define ROUNDEL_TF_CODES(X)                      \
  X(kUnknown, UNKNOWN, 2)                        \
  X(kInvalidArgument, INVALID_ARGUMENT, 3)       \
  X(kFailedPrecondition, FAILED_PRECONDITION, 9) \
  X(kAborted, ABORTED, 10)                       \
  X(kUnimplemented, UNIMPLEMENTED, 12)

#define ROUNDEL_TF_DTYPES(X)     \
  X(kFloat32, FLOAT, 1)          \
  X(kFloat64, DOUBLE, 2)         \
  X(kInt32, INT32, 3)            \
  X(kUInt8, UINT8, 4)            \
  X(kInt16, INT16, 5)            \
  X(kInt8, INT8, 6)              \
  X(kComplex64, COMPLEX64, 8)    \
  X(kInt64, INT64, 9)            \
  X(kBool, BOOL, 10)             \
  X(kBFloat16, BFLOAT16, 14)     \
  X(kUInt16, UINT16, 17)         \
  X(kComplex128, COMPLEX128, 18) \
  X(kFloat16, HALF, 19)          \
  X(kUInt32, UINT32, 22)         \
  X(kUInt64, UINT64, 23)

#define ROUNDEL_TF_ENUMERATOR(ours, theirs, value) ours = value,
enum class Code : int { ROUNDEL_TF_CODES(ROUNDEL_TF_ENUMERATOR) };
enum class DataType : int { ROUNDEL_TF_DTYPES(ROUNDEL_TF_ENUMERATOR) };
#undef ROUNDEL_TF_ENUMERATOR

using ShapeFunction = void (*)(ShapeContext*, StatusHandle*);
using CreateFunction = void* (*)(Construction*);
using ComputeFunction = void (*)(void*, Context*);
using AsyncComputeFunction = void (*)(void*, Context*, Done*);
using DeleteFunction = void (*)(void*);

// The result, the name after "TF_", and the parameters.
// clang-format off
#define ROUNDEL_TF_FUNCTIONS(X) \
  X(StatusHandle*, NewStatus, ()) \
  X(void, DeleteStatus, (StatusHandle*)) \
  X(void, SetStatus, (StatusHandle*, Code, const char*)) \
  X(OpBuilder*, NewOpDefinitionBuilder, (const char*)) \
  X(void, OpDefinitionBuilderAddAttr, (OpBuilder*, const char*)) \
  X(void, OpDefinitionBuilderAddInput, (OpBuilder*, const char*)) \
  X(void, OpDefinitionBuilderAddOutput, (OpBuilder*, const char*)) \
  X(void, OpDefinitionBuilderSetIsStateful, (OpBuilder*, bool)) \
  X(void, OpDefinitionBuilderSetShapeInferenceFunction, (OpBuilder*, ShapeFunction)) \
  X(void, RegisterOpDefinition, (OpBuilder*, StatusHandle*)) \
  X(ShapeHandle*, NewShapeHandle, ()) \
  X(void, DeleteShapeHandle, (ShapeHandle*)) \
  X(int64_t, ShapeInferenceContextNumInputs, (ShapeContext*)) \
  X(void, ShapeInferenceContextGetInput, (ShapeContext*, int, ShapeHandle*, StatusHandle*)) \
  X(void, ShapeInferenceContextSetOutput, (ShapeContext*, int, ShapeHandle*, StatusHandle*)) \
  X(ShapeHandle*, ShapeInferenceContextScalar, (ShapeContext*)) \
  X(ShapeHandle*, ShapeInferenceContextVectorFromSize, (ShapeContext*, size_t)) \
  X(int64_t, ShapeInferenceContextRank, (ShapeContext*, ShapeHandle*)) \
  X(void, ShapeInferenceContextSubshape, \
    (ShapeContext*, ShapeHandle*, int64_t, int64_t, ShapeHandle*, StatusHandle*)) \
  X(void, ShapeInferenceContextConcatenateShapes, \
    (ShapeContext*, ShapeHandle*, ShapeHandle*, ShapeHandle*, StatusHandle*)) \
  X(KernelBuilder*, NewKernelBuilder, \
    (const char*, const char*, CreateFunction, ComputeFunction, DeleteFunction)) \
  X(KernelBuilder*, NewAsyncKernelBuilder, \
    (const char*, const char*, CreateFunction, AsyncComputeFunction, DeleteFunction)) \
  X(void, KernelBuilder_HostMemory, (KernelBuilder*, const char*)) \
  X(void, RegisterKernelBuilder, (const char*, KernelBuilder*, StatusHandle*)) \
  X(StringView, OpKernelConstruction_GetName, (Construction*)) \
  X(void, OpKernelConstruction_GetAttrInt64, \
    (Construction*, const char*, int64_t*, StatusHandle*)) \
  X(void, OpKernelConstruction_GetAttrFloat, \
    (Construction*, const char*, float*, StatusHandle*)) \
  X(void, OpKernelConstruction_GetAttrBool, \
    (Construction*, const char*, unsigned char*, StatusHandle*)) \
  X(void, OpKernelConstruction_GetAttrSize, \
    (Construction*, const char*, int32_t*, int32_t*, StatusHandle*)) \
  X(void, OpKernelConstruction_GetAttrString, \
    (Construction*, const char*, char*, size_t, StatusHandle*)) \
  X(void, OpKernelConstruction_GetAttrStringList, \
    (Construction*, const char*, char**, size_t*, int, void*, size_t, StatusHandle*)) \
  X(int, NumInputs, (Context*)) \
  X(void, GetInput, (Context*, int, Tensor**, StatusHandle*)) \
  X(uint64_t, GetFrameId, (Context*)) \
  X(int64_t, GetIterId, (Context*)) \
  X(Tensor*, AllocateOutput, \
    (Context*, int, DataType, const int64_t*, int, size_t, StatusHandle*)) \
  X(Tensor*, ForwardInputOrAllocateOutput, \
    (Context*, const int*, int, int, const int64_t*, int, int*, StatusHandle*)) \
  X(void, OpKernelContext_Failure, (Context*, StatusHandle*)) \
  X(void, RunAsyncOpKernelDoneCallback, (Done*)) \
  X(DataType, TensorType, (const Tensor*)) \
  X(int, NumDims, (const Tensor*)) \
  X(int64_t, Dim, (const Tensor*, int)) \
  X(void*, TensorData, (const Tensor*)) \
  X(void, DeleteTensor, (Tensor*))
// clang-format on

struct Api {
#define ROUNDEL_TF_POINTER(result, name, parameters) result(*name) parameters;
  ROUNDEL_TF_FUNCTIONS(ROUNDEL_TF_POINTER)
#undef ROUNDEL_TF_POINTER
  // Before TensorFlow 2.22, a Done* points into the stack frame that called the kernel.
  bool done_is_borrowed;
};

// Filled in once, before any operation is registered.
inline Api api;

class OwnedStatus {
 public:
  OwnedStatus() : handle_(api.NewStatus()) {}
  ~OwnedStatus() { api.DeleteStatus(handle_); }
  OwnedStatus(const OwnedStatus&) = delete;
  OwnedStatus& operator=(const OwnedStatus&) = delete;

  operator StatusHandle*() const { return handle_; }

 private:
  StatusHandle* handle_;
};

}  // namespace roundel::tf
