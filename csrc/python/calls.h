// What calls from Python share: text, shapes, errors, and letting go of the GIL.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include "engine/operation.h"

namespace roundel {

namespace nb = nanobind;

// A long text may have been cut within a character.
inline nb::object text_of(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

inline nb::list list_of(const Shape& shape) {
  nb::list lengths;
  for (int64_t length : shape) lengths.append(length);
  return lengths;
}

[[noreturn]] inline void raise(const Status& status) {
  nb::object type = status.failure == Failure::kBadArgument
                        ? nb::borrow(PyExc_ValueError)
                        : nb::module_::import_("roundel.core.errors").attr("HorovodInternalError");
  nb::object error = type(text_of(status.message));
  error.attr("failure") = status.failure;
  PyErr_SetObject(type.ptr(), error.ptr());
  throw nb::python_error();
}

template <class Body>
void without_gil(Body body) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    body();
  } catch (...) {
    error = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (abi::__forced_unwind&) {
    // Python ends a daemon thread that wakes up during exit. Unwinding from here would abort.
    for (;;) pause();
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace roundel
