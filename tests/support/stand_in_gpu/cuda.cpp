// CUDA's driver over host memory. It is compiled against NVIDIA's header, so a wrong name or
// signature fails, and it is as strict as the real one may be: device memory can't be touched from
// the host, a thread needs a context, and nothing runs until it is awaited.
#include <unistd.h>

#include <cstring>
#include <vector>

#include "bridges/xla_ffi.h"
#include "stream.h"

thread_local CUcontext current;

// What the tests set and read.
int stand_in_copies_until_error = -1;
int stand_in_copied_bytes = 0;
int stand_in_shares_gpu = 0;
int stand_in_xla_gpu = 0;
int stand_in_allocations = 0;
roundel::ffi::Error* (*stand_in_handler)(roundel::ffi::CallFrame*);

namespace {

CUctx_st contexts[2];

CUresult copy(void* to, const void* from, size_t bytes, CUstream stream) {
  if (!bytes || stand_in_copies_until_error-- == 0) return CUDA_ERROR_INVALID_VALUE;
  stand_in_copied_bytes += bytes;
  ++stream->copies;
  return enqueue(stream, [=] { return std::memcpy(to, from, bytes), --stream->copies, true; });
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int) { return *device = 0, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the stand-in refuses";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice) {
  snprintf(uuid->bytes, sizeof uuid->bytes, "%015d", stand_in_shares_gpu ? 0 : getpid());
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  *stream = new CUstream_st{current};
  return current && flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = stream->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  const std::lock_guard lock(stream->mutex);
  if (stream->queue.empty()) return CUDA_SUCCESS;
  if (stream->queue.front()()) stream->queue.pop_front();
  return CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  while (cuStreamQuery(stream) != CUDA_SUCCESS) sched_yield();
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (!current || !bytes) return CUDA_ERROR_INVALID_VALUE;
  ++stand_in_allocations;
  *address = reinterpret_cast<CUdeviceptr>(flip(std::memset(new char[bytes], 0x55, bytes)));
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  --stand_in_allocations;
  delete[] flip(address);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  return enqueue(stream, [=] { return std::memset(flip(to), value, bytes), true; });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy(to, flip(from), bytes, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return copy(flip(to), from, bytes, stream);
}

// Lets XLA on the CPU call `stand_in_handler` as XLA on a GPU would: with a stream, with buffers on
// the device, and before the work that fills the operands has run.
extern "C" roundel::ffi::Error* stand_in_xla_handler(roundel::ffi::CallFrame* real) {
  using namespace roundel::ffi;
  if (real->extension_start && real->extension_start->type == kMetadataExtension) {
    return stand_in_handler(real);
  }
  current = &contexts[stand_in_xla_gpu];
  CUstream stream = new CUstream_st{current};
  Api api = *real->api;
  api.get_stream = [](GetStreamArgs* args) -> Error* { return args->stream = args->ctx, nullptr; };
  CallFrame frame = *real;
  frame.api = &api;
  frame.ctx = stream;

  // By DataType.
  constexpr size_t kItemBytes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 0, 8, 2, 0, 16};
  std::deque<std::vector<char>> memory;
  std::deque<Buffer> buffers;
  std::vector<Buffer*> items;
  for (const Buffers* side : {&real->args, &real->rets}) {
    for (int64_t i = 0; i < side->size; ++i) {
      Buffer& buffer = buffers.emplace_back(*side->items[i]);
      size_t bytes = kItemBytes[int(buffer.dtype)];
      for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
      char *own = memory.emplace_back(bytes, 0x55).data(), *xlas = static_cast<char*>(buffer.data);
      if (side == &real->args) enqueue(stream, [=] { return std::copy_n(xlas, bytes, own), true; });
      buffer.data = flip(own);
      items.push_back(&buffer);
    }
  }
  frame.args.items = items.data();
  frame.rets.items = items.data() + frame.args.size;

  Error* error = stand_in_handler(&frame);
  if (stream->copies) abort();  // The handler has freed memory that a copy will use.
  cuStreamSynchronize(stream);
  for (int64_t i = 0; i < frame.rets.size; ++i) {
    const auto& result = memory[frame.args.size + i];
    std::copy(result.begin(), result.end(), static_cast<char*>(real->rets.items[i]->data));
  }
  return error;
}
