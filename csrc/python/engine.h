// The engine as Python holds it, and the ways in which Python submits an operation.
#pragma once

#include <nanobind/stl/string_view.h>

#include "bridges/world.h"
#include "engine/engine.h"
#include "hosts/router.h"
#include "python/mail.h"
#include "python/operation.h"
#include "python/tensors.h"

namespace roundel {

// 0 means never.
inline int64_t limit_ns(double seconds) {
  return seconds > 0 && seconds < kForever / kSecond ? static_cast<int64_t>(seconds * kSecond)
                                                     : kForever;
}

struct PythonEngine {
  PythonEngine(int rank, std::vector<std::string> names, std::vector<int> host_of, int cores,
               int segment_fd, std::optional<int> parent_fd, std::vector<int> child_fds,
               int64_t fusion_bytes, double silence_s, double start_timeout_s, double hold_s,
               double stall_warning_s, double stall_shutdown_s, bool warns, bool log_hides_time,
               bool check)
      : rank(rank), size(static_cast<int>(host_of.size())), wants_origins(check) {
    if (rank < 0 || rank >= size) throw std::invalid_argument("The rank is not in the job.");
    Config config{rank,
                  std::make_shared<const Hosts>(std::move(names), std::move(host_of)),
                  limit_ns(start_timeout_s),
                  hold_s > 0 ? limit_ns(hold_s) : 0,
                  limit_ns(stall_warning_s),
                  limit_ns(stall_shutdown_s),
                  warns,
                  log_hides_time,
                  check,
                  fusion_bytes,
                  limit_ns(silence_s)};
    const int local_size = static_cast<int>(config.hosts->ranks_on(config.host()).size());
    auto segment =
        std::make_shared<const Segment>(segment_fd, local_size, cores, config.hosts->count() > 1);
    segment->reserve(segment_fd, config.local_rank());
    doorbell = {segment, &segment->rank(config.local_rank()).doorbell};
    commons = std::make_shared<Commons>(segment);
    engine = Engine::start(config, segment, make_router(*segment, config, mailbox, commons),
                           {parent_fd, std::move(child_fds)});
  }

  nb::object take_mail() const {
    std::shared_ptr<Mail> mail;
    without_gil([&] { mail = mailbox->take(); });
    return mail_for_python(std::move(mail), doorbell);
  }

  PythonOperation submit(Kind kind, std::string name, int process_set, nb::handle inputs,
                         nb::handle outputs, uint8_t op, int root, double prescale,
                         double postscale, std::optional<std::vector<int64_t>> numbers,
                         bool on_device, Route route, uint64_t token, bool sends_weights,
                         std::vector<std::string> labels, std::string origin, bool waits) {
    Submission submission;
    Request& request = submission.operation->request;
    static_cast<Signature&>(request) = {
        kind, std::move(name), process_set, static_cast<ReduceOp>(op), prescale, postscale,
        root, on_device,       false,       std::move(origin),         route};
    request.token = token;
    request.numbers = std::move(numbers);
    request.sends_weights = sends_weights;
    request.labels = std::move(labels);
    read_buffers(inputs, outputs, outputs.is(inputs), submission);
    return start(std::move(submission), waits);
  }

  // With few arguments, for nanobind takes a tenth of a small operation's time to pass them all.
  PythonOperation submit_one(Kind kind, std::string name, int process_set, nb::handle input,
                             nb::handle output, uint8_t op, int root, bool waits) {
    Submission submission;
    Request& request = submission.operation->request;
    request.kind = kind;
    request.name = std::move(name);
    request.process_set = process_set;
    request.op = static_cast<ReduceOp>(op);
    request.root = root;
    const std::initializer_list<nb::handle> inputs{input}, outputs{output}, none;
    read_buffers(inputs, nb::len(output) ? outputs : none, output.is(input), submission);
    return start(std::move(submission), waits);
  }

  // The result is `output`, or without one a new tensor. None if the call needs `submit`.
  nb::object run_tensor(const Tensors& tensors, Kind kind, nb::handle name, int process_set,
                        nb::handle input, nb::handle output, nb::handle op, nb::handle root) {
    Submission submission;
    if (!read_call(kind, name, process_set, op, root, submission.operation->request) ||
        !read_tensors(tensors, input, output, submission)) {
      return nb::none();
    }
    const PythonOperation started = start(std::move(submission), true);
    if (!output.is_none()) return nb::borrow(output);
    HostOperation& done = started.operation();
    const Layout& result = done.request.outputs[0];
    // As from `adopt` in src/roundel/torch/_tensors.py, so that it can be resized.
    if (result.bytes() == 0) return input.attr("new_empty")(list_of(result.shape));
    return tensors.adopt(std::move(done.memory[0]), result);
  }

  // The same in place, without waiting.
  std::optional<PythonOperation> start_tensor(const Tensors& tensors, Kind kind, nb::handle name,
                                              int process_set, nb::handle tensor, nb::handle op) {
    Submission submission;
    if (!read_call(kind, name, process_set, op, nb::int_(0), submission.operation->request) ||
        !read_tensors(tensors, tensor, tensor, submission)) {
      return std::nullopt;
    }
    return start(std::move(submission), false);
  }

  // False for arguments that src/roundel/core/operations.py has to convert, refuse or add to.
  bool read_call(Kind kind, nb::handle name, int process_set, nb::handle op, nb::handle root,
                 Request& request) const {
    uint8_t op_code;
    std::string_view text;
    if (!nb::try_cast(op, op_code, false) || !nb::try_cast(root, request.root, false) ||
        !(name.is_none() || (PyUnicode_CheckExact(name.ptr()) && nb::try_cast(name, text)))) {
      return false;
    }
    request.kind = kind;
    request.process_set = process_set;
    request.op = static_cast<ReduceOp>(op_code);
    if (!text.empty()) request.name = full_name(kind, text);
    return op_code < kReduceOpCount && request.op != ReduceOp::kAdasum &&
           !(wants_origins && text.empty());
  }

  static bool read_tensors(const Tensors& tensors, nb::handle input, nb::handle output,
                           Submission& submission) {
    Request& request = submission.operation->request;
    if (!tensors.read(input, request.inputs.emplace_back())) return false;
    submission.owners.push_back(nb::borrow(input));
    if (output.is(input)) request.outputs = request.inputs;
    if (output.is(input) || output.is_none()) return true;
    submission.owners.push_back(nb::borrow(output));
    return tensors.read(output, request.outputs.emplace_back());
  }

  template <class List>
  void read_buffers(const List& inputs, const List& outputs, bool in_place,
                    Submission& submission) const {
    Request& request = submission.operation->request;
    const bool is_root = request.kind == Kind::kBroadcast && request.root == rank;
    for (nb::handle input : inputs) {
      request.inputs.push_back(read_buffer(input, in_place && !is_root, submission));
    }
    if (in_place) return void(request.outputs = request.inputs);
    for (nb::handle output : outputs) {
      request.outputs.push_back(read_buffer(output, true, submission));
    }
  }

  PythonOperation start(Submission submission, bool waits) {
    release_orphans();
    PythonOperation operation(engine, std::move(submission));
    operation.start(waits);
    return operation;
  }

  void shutdown() {
    without_gil([&] { engine->shutdown(); });
    if (serves_bridges) world::set_engine(nullptr, {});
    serves_bridges = false;
    for (size_t i = orphans.size(); i > 0; --i) release_orphans();
  }

  const int rank, size;
  const bool wants_origins;
  const std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>();
  std::shared_ptr<Doorbell> doorbell;
  std::shared_ptr<Commons> commons;
  std::shared_ptr<Engine> engine;
  bool serves_bridges = false;
};

}  // namespace roundel
