// PyTorch's tensors, read and made through DLPack's C functions. In Python that takes as long as
// the rest of a small operation.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "engine/buffer.h"
#include "python/dlpack.h"

namespace roundel {

// Needs the GIL.
class Tensors {
 public:
  // Of exactly these types, for a subclass may keep its values elsewhere. The first is the base of
  // the others. If it has no such functions, no tensor is read.
  explicit Tensors(nanobind::tuple types);

  // False unless host memory holds the values as they are, in row-major order. Also for a complex
  // tensor, as DLPack doesn't tell whether it is conjugated.
  bool read(nanobind::handle tensor, Buffer& buffer) const;
  // A tensor that keeps the memory. The dtype is one that `read` has given.
  nanobind::object adopt(std::shared_ptr<void> memory, const Layout& layout) const;

 private:
  bool has_type(nanobind::handle tensor) const;

  const nanobind::tuple types_;
  const nanobind::object is_neg_;
  const dlpack::Api* api_ = nullptr;
};

}  // namespace roundel
