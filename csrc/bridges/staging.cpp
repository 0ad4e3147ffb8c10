#include "bridges/staging.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

namespace roundel {
namespace {

// Whatever its version, and wherever the framework found it.
void* loaded_library(const std::string& name) {
  struct Search {
    std::string part, path;
  } search{"/" + name, ""};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* opaque) -> int {
        auto& search = *static_cast<Search*>(opaque);
        if (std::strstr(library->dlpi_name, search.part.c_str())) search.path = library->dlpi_name;
        return !search.path.empty();
      },
      &search);
  void* library = search.path.empty() ? nullptr : dlopen(search.path.c_str(), RTLD_LAZY);
  if (!library) throw std::runtime_error("Roundel can't find " + name + " in this process.");
  return library;
}

// The symbols are in the order of GpuDriver's fields.
GpuDriver find_driver(const std::string& name, const std::vector<const char*>& symbols) {
  void* library = loaded_library(name);
  auto symbol = symbols.begin();
  const auto find = [&](auto& function) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, *symbol));
    if (!function) throw std::runtime_error(name + " lacks " + *symbol + ", which Roundel needs.");
    ++symbol;
  };
  GpuDriver driver;
  find(driver.to_host);
  find(driver.to_device);
  find(driver.fill);
  find(driver.synchronize);
  find(driver.explain);
  return driver;
}

}  // namespace

const GpuDriver& GpuDriver::cuda() {
  static const GpuDriver driver =
      find_driver("libcuda.so", {"cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2", "cuMemsetD8Async",
                                 "cuStreamSynchronize", "cuGetErrorString"});
  return driver;
}

const GpuDriver& GpuDriver::rocm() {
  static const GpuDriver driver =
      find_driver("libamdhip64.so", {"hipMemcpyDtoHAsync", "hipMemcpyHtoDAsync", "hipMemsetD8Async",
                                     "hipStreamSynchronize", "hipDrvGetErrorString"});
  return driver;
}

// After an error, copies that were queued before it may still use the blocks.
Staging::~Staging() {
  if (copying_) driver_->synchronize(stream_);
}

std::vector<Buffer> Staging::read(const std::vector<Buffer>& buffers) {
  std::vector<Buffer> room = room_for(buffers);
  if (driver_) copy(driver_->to_host, buffers, room);
  return room;
}

std::vector<Buffer> Staging::room_for(std::vector<Buffer> buffers) {
  if (!driver_) return buffers;
  for (Buffer& buffer : buffers) buffer.data = blocks_.emplace_back(new char[buffer.bytes()]).get();
  return buffers;
}

void Staging::write(const std::vector<Buffer>& room, const std::vector<Buffer>& buffers) {
  if (driver_) copy(driver_->to_device, room, buffers);
}

void Staging::clear(const Buffer& buffer) {
  if (!driver_) {
    std::fill_n(buffer.data, buffer.bytes(), 0);
  } else if (buffer.bytes()) {
    check(driver_->fill(buffer.data, 0, buffer.bytes(), stream_));
  }
}

void Staging::copy(decltype(GpuDriver::to_host) function, const std::vector<Buffer>& from,
                   const std::vector<Buffer>& to) {
  copying_ = true;
  for (size_t i = 0; i < from.size(); ++i) {
    if (from[i].bytes()) check(function(to[i].data, from[i].data, from[i].bytes(), stream_));
  }
  check(driver_->synchronize(stream_));
  copying_ = false;
}

void Staging::check(int error) const {
  if (!error) return;
  const char* text = nullptr;
  driver_->explain(error, &text);
  throw std::runtime_error("Roundel's copy between the GPU and host memory failed with error " +
                           std::to_string(error) + (text ? std::string(": ") + text : "") + ".");
}

}  // namespace roundel
