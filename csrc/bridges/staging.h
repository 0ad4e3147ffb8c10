// Copies between a GPU and host memory, in the order of a stream. The few functions that this takes
// come from the driver that the framework has loaded, so nothing links against CUDA or ROCm.
// tests/support/stand_in_gpu defines them under the vendors' own declarations.
#pragma once

#include <memory>
#include <vector>

#include "engine/buffer.h"

namespace roundel {

// Each function returns 0 or an error's number.
struct GpuDriver {
  int (*to_host)(void* to, const void* from, size_t bytes, void* stream);
  int (*to_device)(void* to, const void* from, size_t bytes, void* stream);
  int (*fill)(void* to, unsigned char value, size_t bytes, void* stream);
  int (*synchronize)(void* stream);
  int (*explain)(int error, const char** text);

  // These throw std::runtime_error if the process has no such driver.
  static const GpuDriver& cuda();
  static const GpuDriver& rocm();
};

// Host memory for the contiguous buffers of one call. The stream's context must be current, as it
// is while XLA runs a program. A driver's error is thrown as std::runtime_error.
class Staging {
 public:
  // For buffers in host memory, which stand for themselves.
  Staging() = default;
  Staging(const GpuDriver& driver, void* stream) : driver_(&driver), stream_(stream) {}
  ~Staging();

  void* stream() const { return stream_; }

  // The buffers as they are once the stream's work so far is done.
  std::vector<Buffer> read(const std::vector<Buffer>& buffers);
  // Memory of the same layouts, to be filled and then given to `write`.
  std::vector<Buffer> room_for(std::vector<Buffer> buffers);
  void write(const std::vector<Buffer>& room, const std::vector<Buffer>& buffers);
  void clear(const Buffer& buffer);

 private:
  void copy(decltype(GpuDriver::to_host) function, const std::vector<Buffer>& from,
            const std::vector<Buffer>& to);
  void check(int error) const;

  const GpuDriver* driver_ = nullptr;
  void* stream_ = nullptr;
  std::vector<std::unique_ptr<char[]>> blocks_;
  bool copying_ = false;
};

}  // namespace roundel
