// NCCL over files, on the streams of cuda.cpp, for the real nccl4py to load. Like the real one's,
// its kernels wait for the other ranks until they are aborted.
#include "stream.h"

// The headers of the small floats need CUDA's C++ library, and nothing here needs them.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

struct ncclComm {
  std::string folder;
  int size, rank;
  int calls = 0;
  std::atomic<bool> aborted{false};
};

// What the tests set and read.
int stand_in_nccl_calls = 0;
int stand_in_nccl_communicators = 0;
int stand_in_nccl_bias = 0;
int stand_in_nccl_error = 0;
int stand_in_nccl_crashes = 0;

namespace {

using Parts = std::vector<std::string>;  // What each rank sent.

ncclResult_t exchange(const void* sent, size_t bytes, ncclComm* comm, CUstream stream,
                      std::function<void(const Parts&)> finish) {
  if (stand_in_nccl_crashes) _exit(7);
  ++stand_in_nccl_calls;
  const std::string stem = comm->folder + "/" + std::to_string(comm->calls++) + ".";
  const auto kernel = [=, has_sent = false]() mutable {
    if (comm->aborted) return true;
    if (!std::exchange(has_sent, true)) {
      const std::string mine = stem + std::to_string(comm->rank);
      std::ofstream(mine + "~").write(flip(sent), bytes);
      rename((mine + "~").c_str(), mine.c_str());
    }
    Parts parts;
    for (int rank = 0; rank < comm->size; ++rank) {
      std::ifstream file(stem + std::to_string(rank));
      if (!file) return false;
      if (!file.read(parts.emplace_back(bytes, 0).data(), bytes) || file.peek() != EOF) abort();
    }
    return finish(parts), true;
  };
  return enqueue(stream, kernel) == CUDA_SUCCESS ? ncclSuccess : ncclUnhandledCudaError;
}

// Each rank sends `total` values, and gets `count` of the results from `first` on.
ncclResult_t reduce(const void* sent, void* received, size_t total, size_t first, size_t count,
                    ncclDataType_t type, ncclRedOp_t op, ncclComm* comm, CUstream stream) {
  const auto as = [=](auto zero) {
    using T = decltype(zero);
    return exchange(sent, total * sizeof(T), comm, stream, [=](const Parts& parts) {
      for (size_t i = 0; i < count; ++i) {
        T sum = stand_in_nccl_bias;
        for (const auto& part : parts) sum += reinterpret_cast<const T*>(part.data())[first + i];
        reinterpret_cast<T*>(flip(received))[i] = op == ncclAvg ? sum / comm->size : sum;
      }
    });
  };
  if (op != ncclSum && op != ncclAvg) return ncclInvalidArgument;
  if (type == ncclFloat32) return as(float());
  if (type == ncclFloat64) return as(double());
  if (type == ncclInt32) return as(int32_t());
  return type == ncclInt64 ? as(int64_t()) : ncclInvalidArgument;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "the stand-in refuses"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return --stand_in_nccl_communicators, ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return comm->aborted = true, ncclCommDestroy(comm); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  snprintf(id->internal, sizeof id->internal, "%s/XXXXXX", getenv("STAND_IN_FOLDER"));
  return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  if (!current || rank >= size) return ncclInvalidUsage;
  ++stand_in_nccl_communicators;
  *comm = new ncclComm{id.internal, size, rank};
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclResult_t(stand_in_nccl_error);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sent, void* received, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduce(sent, received, count, 0, count, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* sent, void* received, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduce(sent, received, count * comm->size, count * comm->rank, count, type, op, comm,
                stream);
}

ncclResult_t ncclBroadcast(const void* sent, void* received, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclUint8) return ncclInvalidArgument;
  return exchange(sent, count, comm, stream,
                  [=](const Parts& parts) { parts.at(root).copy(flip(received), count); });
}

ncclResult_t ncclAllGather(const void* sent, void* received, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclUint8) return ncclInvalidArgument;
  return exchange(sent, count, comm, stream, [=](const Parts& parts) {
    for (size_t i = 0; i < parts.size(); ++i) parts[i].copy(flip(received) + i * count, count);
  });
}
