#include "python/tensors.h"

#include <algorithm>

namespace nb = nanobind;

namespace roundel {
namespace {

struct Spelling {
  DType dtype;
  uint8_t code, bits;
};

// No 8-bit integers: PyTorch spells its narrower ones in the same way.
constexpr Spelling kSpellings[] = {
    {DType::kFloat32, dlpack::kFloat, 32}, {DType::kBFloat16, dlpack::kBfloat, 16},
    {DType::kFloat16, dlpack::kFloat, 16}, {DType::kFloat64, dlpack::kFloat, 64},
    {DType::kInt64, dlpack::kInt, 64},     {DType::kInt32, dlpack::kInt, 32},
    {DType::kInt16, dlpack::kInt, 16},     {DType::kBool, dlpack::kBool, 8}};

template <class Test>
const Spelling* find_spelling(Test test) {
  const Spelling* found = std::find_if(std::begin(kSpellings), std::end(kSpellings), test);
  return found == std::end(kSpellings) ? nullptr : found;
}

bool is_contiguous(const dlpack::Tensor& tensor) {
  int64_t expected = 1;
  for (int axis = tensor.ndim; tensor.strides && axis-- > 0; expected *= tensor.shape[axis]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
  }
  return true;
}

// A view of a freed storage has its offset for an address. Real memory seldom lies as low.
bool has_memory(nb::handle tensor, const dlpack::Tensor& view) {
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  if (address >> 40) return true;
  return address > nb::cast<size_t>(tensor.attr("storage_offset")()) * view.dtype.bits / 8;
}

struct Loan {
  std::shared_ptr<void> memory;
  Shape shape, strides;
  dlpack::ManagedTensor managed;
};

}  // namespace

Tensors::Tensors(nb::tuple types) : types_(types), is_neg_(types[0].attr("is_neg")) {
  const nb::object capsule = nb::getattr(types[0], "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), dlpack::kCapsuleName)) return;
  auto api =
      static_cast<const dlpack::Api*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
  while (api && api->version.major != dlpack::kMajorVersion) api = api->older;
  if (api && api->describe) api_ = api;
}

bool Tensors::has_type(nb::handle tensor) const {
  for (nb::handle type : types_) {
    if (tensor.type().is(type)) return true;
  }
  return false;
}

bool Tensors::read(nb::handle tensor, Buffer& buffer) const {
  if (!api_ || !has_type(tensor) || is_neg_(tensor).is(Py_True)) return false;
  dlpack::Tensor view;
  if (api_->describe(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  const Spelling* spelling = find_spelling([&](const Spelling& each) {
    return each.code == view.dtype.code && each.bits == view.dtype.bits && view.dtype.lanes == 1;
  });
  if (!spelling || view.device_type != dlpack::kCpu) return false;
  if (!has_memory(tensor, view) || !is_contiguous(view)) return false;
  buffer.dtype = spelling->dtype;
  buffer.shape.assign(view.shape, view.shape + view.ndim);
  buffer.data = static_cast<char*>(view.data) + view.byte_offset;
  return true;
}

nb::object Tensors::adopt(std::shared_ptr<void> memory, const Layout& layout) const {
  const Spelling& spelling =
      *find_spelling([&](const Spelling& each) { return each.dtype == layout.dtype; });
  Loan* loan = new Loan{std::move(memory), layout.shape, layout.shape, {}};
  int64_t stride = 1;
  for (size_t axis = layout.shape.size(); axis-- > 0; stride *= layout.shape[axis]) {
    loan->strides[axis] = stride;
  }
  loan->managed = {api_->version,
                   loan,
                   [](dlpack::ManagedTensor* self) { delete static_cast<Loan*>(self->context); },
                   0,
                   {loan->memory.get(),
                    dlpack::kCpu,
                    0,
                    static_cast<int32_t>(layout.shape.size()),
                    {spelling.code, spelling.bits, 1},
                    loan->shape.data(),
                    loan->strides.data(),
                    0}};
  void* tensor;
  if (api_->adopt(&loan->managed, &tensor) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(tensor));
}

}  // namespace roundel
