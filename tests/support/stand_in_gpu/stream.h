#pragma once

#include <cuda.h>

#include <deque>
#include <functional>
#include <mutex>

struct CUctx_st {};

struct CUstream_st {
  CUcontext context;
  std::mutex mutex;
  std::deque<std::function<bool()>> queue;  // Work says whether it is done.
  int copies = 0;                           // Those in the queue that use host memory.
};

constexpr uintptr_t kDeviceBit = 1ull << 62;

extern thread_local CUcontext current;

// Turns a device address into a host address and back. Whoever confuses them crashes.
inline char* flip(uintptr_t address) { return reinterpret_cast<char*>(address ^ kDeviceBit); }
inline char* flip(const void* address) { return flip(reinterpret_cast<uintptr_t>(address)); }

inline CUresult enqueue(CUstream stream, std::function<bool()> work) {
  if (current != stream->context) return CUDA_ERROR_INVALID_CONTEXT;
  const std::lock_guard lock(stream->mutex);
  stream->queue.push_back(std::move(work));
  return CUDA_SUCCESS;
}
