// An operation as Python holds it, with the objects that own its buffers.
#pragma once

#include <nanobind/stl/vector.h>

#include "engine/engine.h"
#include "python/calls.h"
#include "python/results.h"

namespace roundel {

// A wait comes back to Python this often, to run signal handlers.
constexpr int64_t kWaitSliceNs = 50 * kMillisecond;

// An operation whose results, if it needs memory for them, become NumPy arrays.
struct HostOperation : Operation {
  char* allocate(size_t, const Layout& layout) override {
    return static_cast<char*>(memory.emplace_back(allocate_result(layout.bytes())).get());
  }

  std::vector<std::shared_ptr<void>> memory;
};

// An operation, with the Python objects that own its buffers. Needs the GIL.
struct Submission {
  std::shared_ptr<HostOperation> operation = std::make_shared<HostOperation>();
  std::vector<nb::object> owners;
};

// Submissions that Python has dropped before they were done. Never destroyed, as that needs the
// GIL.
inline std::deque<Submission>& orphans = *new std::deque<Submission>;

// Looks at a few more than can have been added since, so an orphan that never ends blocks none.
inline void release_orphans() {
  for (int i = 0; i < 2 && !orphans.empty(); ++i) {
    Submission orphan = std::move(orphans.front());
    orphans.pop_front();
    if (!orphan.operation->done()) orphans.push_back(std::move(orphan));
  }
}

// A result's bytes, with Python's buffer protocol.
struct Memory {
  static int expose(PyObject* self, Py_buffer* view, int flags) {
    const Memory& memory = *nb::inst_ptr<Memory>(self);
    return PyBuffer_FillInfo(view, self, memory.block.get(), memory.bytes, false, flags);
  }

  std::shared_ptr<void> block;
  size_t bytes;
};

// nanobind would first copy a subclass of tuple, such as torch.Size.
inline Shape read_shape(nb::handle numbers) {
  const auto tuple =
      PyTuple_Check(numbers.ptr()) ? nb::borrow<nb::tuple>(numbers) : nb::tuple(numbers);
  Shape shape(tuple.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] = nb::cast<int64_t>(tuple[axis]);
  }
  return shape;
}

// See src/roundel/core/buffers.py.
inline Buffer read_buffer(nb::handle description, bool writes, Submission& submission) {
  const auto fields = nb::cast<nb::tuple>(description);
  Buffer buffer;
  buffer.dtype = static_cast<DType>(nb::cast<uint8_t>(fields[1]));
  submission.owners.push_back(fields[0]);
  if (fields.size() > 2) {
    buffer.data = reinterpret_cast<char*>(nb::cast<uintptr_t>(fields[2]));
    buffer.shape = read_shape(fields[3]);
    if (!fields[4].is_none()) buffer.strides = read_shape(fields[4]);
    for (int64_t& stride : buffer.strides) stride *= static_cast<int64_t>(size_of(buffer.dtype));
    return buffer;
  }
  // Without a format, so that dtypes from outside NumPy pass too.
  Py_buffer view;
  if (PyObject_GetBuffer(submission.owners.back().ptr(), &view, PyBUF_STRIDES) != 0) {
    throw nb::python_error();
  }
  buffer.data = static_cast<char*>(view.buf);
  buffer.shape.assign(view.shape, view.shape + view.ndim);
  buffer.strides.assign(view.strides, view.strides + view.ndim);
  const bool is_read_only = view.readonly;
  PyBuffer_Release(&view);
  if (writes && is_read_only) {
    raise({Failure::kBadArgument, submission.operation->request.title() +
                                      ": the array is read-only, so it can't be overwritten."});
  }
  return buffer;
}

class PythonOperation {
 public:
  PythonOperation(std::shared_ptr<Engine> engine, Submission submission)
      : engine_(std::move(engine)), submission_(std::move(submission)) {}
  PythonOperation(PythonOperation&&) = default;
  ~PythonOperation() {
    if (submission_.operation && !operation().done()) orphans.push_back(std::move(submission_));
  }

  HostOperation& operation() const { return *submission_.operation; }

  void start(bool waits) {
    if (!waits) {
      if (!engine_->submit(submission_.operation)) raise(operation().status);
      return;
    }
    without_gil([&] { engine_->run(submission_.operation, kWaitSliceNs); });
    wait();
  }

  bool done() const { return engine_->poll(operation()); }

  void wait() const {
    while (!engine_->wait(operation(), 0)) {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      without_gil([&] { engine_->wait(operation(), kWaitSliceNs); });
    }
    if (!operation().status.ok()) raise(operation().status);
  }

  nb::list allocated() const {
    wait();
    nb::list results;
    for (size_t i = 0; i < operation().memory.size(); ++i) {
      const Buffer& output = operation().request.outputs[i];
      results.append(
          nb::make_tuple(Memory{operation().memory[i], output.bytes()}, list_of(output.shape)));
    }
    return results;
  }

  nb::list shared() const {
    nb::list entries;
    for (const auto& [ranks, bytes] : operation().shared) {
      entries.append(nb::make_tuple(ranks.list(), nb::bytes(bytes.data(), bytes.size())));
    }
    return entries;
  }

 private:
  std::shared_ptr<Engine> engine_;
  Submission submission_;
};

}  // namespace roundel
