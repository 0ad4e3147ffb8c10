// roundel._native: the engine, for Python. src/roundel/_native.pyi has the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "engine/liveness.h"
#include "python/engine.h"
#include "tree/shape.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel {
namespace {

void translate_system_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    nb::object text = nb::steal(PyUnicode_DecodeFSDefault(error.what()));
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), text).ptr());
  }
}

}  // namespace
}  // namespace roundel

NB_MODULE(_native, module) {
  using namespace roundel;
  // Handles in a script's globals outlive the module, and that is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_system_error);

  nb::dict dtypes;
  for (int code = 0; code < kDTypeCount; ++code) dtypes[name_of(static_cast<DType>(code))] = code;
  module.attr("DTYPES") = dtypes;
  module.attr("NOT_INITIALIZED") = world::not_initialized().message;

  nb::enum_<Kind>(module, "Kind")
      .value("ALLREDUCE", Kind::kAllreduce)
      .value("ALLGATHER", Kind::kAllgather)
      .value("BROADCAST", Kind::kBroadcast)
      .value("ALLTOALL", Kind::kAlltoall)
      .value("REDUCESCATTER", Kind::kReducescatter)
      .value("SPARSE_GATHER", Kind::kSparseGather)
      .value("BARRIER", Kind::kBarrier)
      .value("JOIN", Kind::kJoin)
      .value("COMPARE_WEIGHTS", Kind::kCompareWeights)
      .value("ADD_PROCESS_SET", Kind::kAddProcessSet)
      .value("REMOVE_PROCESS_SET", Kind::kRemoveProcessSet)
      .value("SHARE", Kind::kShare)
      .value("OPEN_GROUP", Kind::kOpenGroup)
      .value("LEAVE_GROUP", Kind::kLeaveGroup);

  nb::enum_<Route>(module, "Route")
      .value("HOST", Route::kHost)
      .value("TORCH", Route::kTorch)
      .value("STREAM", Route::kStream);

  nb::enum_<Cause>(module, "Cause")
      .value("DEATH", Cause::kDeath)
      .value("SILENCE", Cause::kSilence)
      .value("ERROR", Cause::kError)
      .value("STALL", Cause::kStall);

  nb::class_<Fault>(module, "Fault")
      .def_ro("cause", &Fault::cause)
      .def_ro("rank", &Fault::rank)
      .def_prop_ro("reason", [](const Fault& self) { return text_of(self.reason); });

  define_mail(module);
  module.def("tree_parent", tree_parent);
  module.def("tree_children", tree_children);
  module.def("start_pulse", [](int fd, const nb::bytes& message, double interval_s) {
    start_pulse(fd, {message.c_str(), message.size()}, static_cast<int64_t>(interval_s * kSecond));
  });

  nb::enum_<Failure>(module, "Failure")
      .value("BAD_ARGUMENT", Failure::kBadArgument)
      .value("PRECONDITION", Failure::kPrecondition)
      .value("UNSUPPORTED_OP", Failure::kUnsupportedOp)
      .value("JOB_ENDED", Failure::kJobEnded);

  static PyType_Slot memory_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(Memory::expose)},
                                       {0, nullptr}};
  nb::class_<Memory>(module, "Memory", nb::type_slots(memory_slots));

  nb::class_<Tensors>(module, "Tensors").def(nb::init<nb::tuple>());

  nb::class_<PythonOperation>(module, "Operation")
      .def("done", &PythonOperation::done)
      .def("wait", &PythonOperation::wait)
      .def("allocated", &PythonOperation::allocated)
      .def_prop_ro("received_splits",
                   [](const PythonOperation& self) { return self.operation().received_splits; })
      .def_prop_ro("shared", &PythonOperation::shared)
      .def_prop_ro("value", [](const PythonOperation& self) { return self.operation().value; });

  const auto any = nb::arg().none();
  nb::class_<PythonEngine>(module, "Engine")
      .def(nb::init<int, std::vector<std::string>, std::vector<int>, int, int, std::optional<int>,
                    std::vector<int>, int64_t, double, double, double, double, double, bool, bool,
                    bool>(),
           nb::kw_only(), "rank"_a, "hosts"_a, "host_of"_a, "cores"_a, "segment_fd"_a,
           "parent_fd"_a.none(), "child_fds"_a, "fusion_bytes"_a, "silence_s"_a,
           "start_timeout_s"_a, "hold_s"_a, "stall_warning_s"_a, "stall_shutdown_s"_a, "warns"_a,
           "log_hides_time"_a, "check"_a)
      .def("submit", &PythonEngine::submit, "kind"_a, "name"_a, "process_set"_a, "inputs"_a,
           "outputs"_a, "op"_a, "root"_a, "prescale"_a, "postscale"_a, "numbers"_a.none(),
           "on_device"_a, "route"_a, "token"_a, "sends_weights"_a, "labels"_a, "origin"_a, "wait"_a)
      .def("awaited_ranks", [](PythonEngine& self,
                               int process_set) { return self.engine->awaited_ranks(process_set); })
      .def("submit_one", &PythonEngine::submit_one)
      .def("run_tensor", &PythonEngine::run_tensor, any, any, any, any, any, any, any, any)
      .def("start_tensor", &PythonEngine::start_tensor, any, any, any, any, any, any)
      .def("allocate_shared",
           [](PythonEngine& self, int segment_fd, size_t bytes) -> std::optional<Memory> {
             std::shared_ptr<void> block = self.commons->allocate(segment_fd, bytes);
             return block ? std::optional(Memory{std::move(block), bytes}) : std::nullopt;
           })
      .def("count_step",
           [](PythonEngine& self, const std::string& watch, int process_set) {
             return self.engine->count_step(watch, process_set);
           })
      .def("start_timeline",
           [](PythonEngine& self, nb::bytes path, bool mark_cycles, bool resumes) {
             const std::string text(path.c_str(), path.size());
             without_gil([&] { self.engine->start_timeline(text, mark_cycles, resumes); });
           })
      .def("stop_timeline",
           [](PythonEngine& self) { without_gil([&] { self.engine->stop_timeline(); }); })
      .def("pin_thread", [](PythonEngine& self, int cpu) { return self.engine->pin_thread(cpu); })
      .def("serve_bridges",
           [](PythonEngine& self, int local_rank, int local_size) {
             world::set_engine(self.engine, {self.rank, self.size, local_rank, local_size});
             self.serves_bridges = true;
           })
      .def("fail",
           [](PythonEngine& self, std::string reason) {
             self.engine->fail({Cause::kError, self.rank, std::move(reason)});
           })
      .def("fault", [](PythonEngine& self) { return self.engine->fault(); })
      .def("await_stall",
           [](PythonEngine& self) {
             auto notice = Engine::Notice::kEnded;
             without_gil([&] { notice = self.engine->await_notice(); });
             return notice == Engine::Notice::kStacksWanted;
           })
      .def("give_stacks",
           [](PythonEngine& self, const std::string& stacks) { self.engine->give_stacks(stacks); })
      .def("failure",
           [](PythonEngine& self) {
             const std::optional<Fault> fault = self.engine->fault();
             return fault ? text_of(fault->reason) : nb::none();
           })
      .def("take_mail", &PythonEngine::take_mail)
      .def("shutdown", &PythonEngine::shutdown);
}
