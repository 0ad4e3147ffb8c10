#include "bridges/xla.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <stdexcept>
#include <string_view>

#include "bridges/staging.h"
#include "bridges/world.h"

namespace roundel {
namespace {

constexpr int kUnknownProcessSet = -3;

constexpr std::pair<std::string_view, Kind> kKinds[] = {
    {"allreduce", Kind::kAllreduce},
    {"allgather", Kind::kAllgather},
    {"broadcast", Kind::kBroadcast},
    {"alltoall", Kind::kAlltoall},
    {"reducescatter", Kind::kReducescatter},
    {"sparse_gather", Kind::kSparseGather},
    {"barrier", Kind::kBarrier},
    {"join", Kind::kJoin},
    {"compare_weights", Kind::kCompareWeights},
};

constexpr std::pair<ffi::DataType, DType> kDTypes[] = {
    {ffi::DataType::kPred, DType::kBool},       {ffi::DataType::kS8, DType::kInt8},
    {ffi::DataType::kS16, DType::kInt16},       {ffi::DataType::kS32, DType::kInt32},
    {ffi::DataType::kS64, DType::kInt64},       {ffi::DataType::kU8, DType::kUInt8},
    {ffi::DataType::kU16, DType::kUInt16},      {ffi::DataType::kU32, DType::kUInt32},
    {ffi::DataType::kU64, DType::kUInt64},      {ffi::DataType::kF16, DType::kFloat16},
    {ffi::DataType::kBf16, DType::kBFloat16},   {ffi::DataType::kF32, DType::kFloat32},
    {ffi::DataType::kF64, DType::kFloat64},     {ffi::DataType::kC64, DType::kComplex64},
    {ffi::DataType::kC128, DType::kComplex128},
};

std::atomic<bool> uses_nccl{false};

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

class Attributes {
 public:
  explicit Attributes(const ffi::Attrs& attrs) : attrs_(attrs) {}

  std::string_view text(std::string_view name) const {
    const auto* span = find<ffi::ByteSpan>(name, ffi::AttrType::kString);
    return span ? std::string_view(span->ptr, span->len) : std::string_view();
  }

  int64_t whole(std::string_view name, int64_t fallback) const {
    const auto* scalar = find<ffi::Scalar>(name, ffi::AttrType::kScalar);
    if (!scalar) return fallback;
    if (scalar->dtype == ffi::DataType::kPred) return *static_cast<const bool*>(scalar->value);
    if (scalar->dtype == ffi::DataType::kS32) return *static_cast<const int32_t*>(scalar->value);
    if (scalar->dtype != ffi::DataType::kS64) refuse(name);
    return *static_cast<const int64_t*>(scalar->value);
  }

  // A number too large for an int stays as invalid a rank or id as it was.
  int index(std::string_view name) const {
    return static_cast<int>(std::clamp<int64_t>(whole(name, 0), INT32_MIN, INT32_MAX));
  }

  double factor(std::string_view name) const {
    const auto* scalar = find<ffi::Scalar>(name, ffi::AttrType::kScalar);
    if (!scalar) return 1;
    if (scalar->dtype != ffi::DataType::kF64) refuse(name);
    return *static_cast<const double*>(scalar->value);
  }

  std::optional<std::vector<int64_t>> numbers(std::string_view name) const {
    const auto* array = find<ffi::Array>(name, ffi::AttrType::kArray);
    if (!array) return std::nullopt;
    if (array->dtype != ffi::DataType::kS64) refuse(name);
    const auto* first = static_cast<const int64_t*>(array->data);
    return std::vector<int64_t>(first, first + array->size);
  }

 private:
  template <typename T>
  const T* find(std::string_view name, ffi::AttrType type) const {
    for (int64_t i = 0; i < attrs_.size; ++i) {
      if (std::string_view(attrs_.names[i]->ptr, attrs_.names[i]->len) != name) continue;
      if (attrs_.types[i] != type) refuse(name);
      return static_cast<const T*>(attrs_.attrs[i]);
    }
    return nullptr;
  }

  [[noreturn]] static void refuse(std::string_view name) {
    throw std::invalid_argument("The attribute \"" + std::string(name) +
                                "\" of Roundel's XLA call has the wrong type.");
  }

  const ffi::Attrs& attrs_;
};

Buffer describe(const ffi::Buffer& from) {
  const auto* known = std::find_if(std::begin(kDTypes), std::end(kDTypes),
                                   [&](const auto& pair) { return pair.first == from.dtype; });
  require(known != std::end(kDTypes),
          "8-bit floats and types below 8 bits can't be exchanged. Cast to a wider dtype.");
  Buffer buffer;
  buffer.dtype = known->second;
  buffer.shape.assign(from.dims, from.dims + from.rank);
  buffer.data = static_cast<char*>(from.data);
  return buffer;
}

// Leaves out the last one, which only orders the calls.
std::vector<Buffer> describe(const ffi::Buffers& from) {
  require(from.size > 0, "Roundel's XLA call lacks its ordering operand or result.");
  std::vector<Buffer> buffers;
  buffers.reserve(from.size - 1);
  for (int64_t i = 0; i + 1 < from.size; ++i) buffers.push_back(describe(*from.items[i]));
  return buffers;
}

void clear_ordering_result(const ffi::Buffers& results, Staging& staging) {
  const ffi::Buffer& last = *results.items[results.size - 1];
  if (last.dtype != ffi::DataType::kToken) staging.clear(describe(last));
}

void write_number(const std::vector<Buffer>& results, int32_t number) {
  require(results.size() == 1 && results[0].dtype == DType::kInt32 && results[0].shape.empty(),
          "This kind of Roundel's XLA call has one result, an int32 scalar.");
  std::memcpy(results[0].data, &number, sizeof number);
}

Status answer_query(std::string_view query, int process_set, const std::vector<Buffer>& results) {
  const auto place = world::place();
  if (!place) return world::not_initialized();
  const auto ranks = world::process_set(process_set);
  if (query == "rank") {
    write_number(results, place->rank);
  } else if (query == "local_rank") {
    write_number(results, place->local_rank);
  } else if (query == "local_size") {
    write_number(results, place->local_size);
  } else if (query == "process_set_included") {
    write_number(results, ranks ? std::binary_search(ranks->begin(), ranks->end(), place->rank)
                                : kUnknownProcessSet);
  } else if (query != "size") {
    return {Failure::kBadArgument,
            "Roundel's XLA call has no kind \"" + std::string(query) + "\"."};
  } else if (ranks) {
    write_number(results, static_cast<int32_t>(ranks->size()));
  } else {
    return {Failure::kBadArgument,
            "No process set has the id " + std::to_string(process_set) + "."};
  }
  return {};
}

// An operation whose outputs XLA has already allocated.
class CompiledOperation : public Operation {
 public:
  explicit CompiledOperation(std::vector<Buffer> results) : results_(std::move(results)) {}

  char* allocate(size_t index, const Layout& layout) override {
    const Buffer& result = results_[index];
    if (result.dtype == layout.dtype && result.shape == layout.shape) return result.data;
    // The other ranks can still finish if what doesn't fit is received and dropped.
    misfit_ = request.title() + ": the program was compiled for a result of shape " +
              to_text(result.shape) + ", and the ranks sent " + to_text(layout.shape) +
              ". Compile it again after the process set changes.";
    return dropped_.emplace_back(layout.bytes()).data();
  }

  Status outcome() const {
    return status.ok() && !misfit_.empty() ? Status{Failure::kPrecondition, misfit_} : status;
  }

 private:
  std::vector<Buffer> results_;
  std::list<std::vector<char>> dropped_;
  std::string misfit_;
};

std::vector<std::string> split_labels(std::string_view text) {
  std::vector<std::string> labels;
  for (size_t end; (end = text.find('\0')) != text.npos; text.remove_prefix(end + 1)) {
    labels.emplace_back(text.substr(0, end));
  }
  return labels;
}

Request read_request(Kind kind, const Attributes& attributes, const ffi::Buffers& operands) {
  const int64_t op = attributes.whole("op", static_cast<int>(ReduceOp::kSum));
  require(op >= 0 && op < kReduceOpCount, "op must be Average, Sum, Adasum, Min, Max or Product.");
  Request request;
  request.kind = kind;
  request.name = attributes.text("name");
  request.process_set = attributes.index("process_set");
  request.op = static_cast<ReduceOp>(op);
  request.prescale = attributes.factor("prescale");
  request.postscale = attributes.factor("postscale");
  request.root = attributes.index("root");
  request.equal_shapes = attributes.whole("equal_shapes", 1);
  request.origin = attributes.text("origin");
  request.inputs = describe(operands);
  request.numbers = attributes.numbers("splits");
  request.sends_weights = attributes.whole("sends_weights", 0);
  request.labels = split_labels(attributes.text("labels"));
  require(kind != Kind::kCompareWeights || request.labels.size() == request.inputs.size(),
          "Roundel's XLA call needs one label per weight.");
  return request;
}

// Whether one call of NCCL for each tensor does what the engine would. It doesn't for 16-bit
// floats, which the engine sums in float32, nor for the NaNs of Min and Max. Ranks whose operations
// match get the same answer.
bool suits_nccl(const Request& request, const std::vector<Buffer>& results) {
  const auto place = world::place();
  if (!place || request.process_set != 0 || !request.equal_shapes) return false;
  const auto suits = [&](const Buffer& input, const Buffer& result) {
    const bool is_float = input.dtype == DType::kFloat32 || input.dtype == DType::kFloat64;
    const bool is_whole = input.dtype == DType::kInt32 || input.dtype == DType::kInt64;
    const bool adds = request.prescale == 1 && request.postscale == 1 &&
                      (request.op == ReduceOp::kSum ? is_float || is_whole
                                                    : is_float && request.op == ReduceOp::kAverage);
    const int64_t rows = input.rows();
    // A result that was compiled for another size of job is refused in host memory.
    switch (request.kind) {
      case Kind::kAllreduce:
        return adds && result == input;
      case Kind::kReducescatter:
        return adds && rows % place->size == 0 && result == input.with_rows(rows / place->size);
      case Kind::kBroadcast:
        return result == input;
      case Kind::kAllgather:
        return result == input.with_rows(rows * place->size);
      default:
        return false;
    }
  };
  return !results.empty() && std::equal(request.inputs.begin(), request.inputs.end(),
                                        results.begin(), results.end(), suits);
}

Status run(Request request, const std::vector<Buffer>& results) {
  const auto operation = std::make_shared<CompiledOperation>(results);
  operation->request = std::move(request);
  world::run(operation);
  if (operation->request.kind == Kind::kJoin && operation->status.ok()) {
    write_number(results, operation->value);
  }
  return operation->outcome();
}

void echo(const std::vector<Buffer>& tensors, const std::vector<Buffer>& results) {
  require(std::equal(tensors.begin(), tensors.end(), results.begin(), results.end()),
          "Roundel's XLA call needs one result like each tensor.");
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::copy_n(tensors[i].data, tensors[i].bytes(), results[i].data);
  }
}

Status execute(const ffi::CallFrame& frame, Staging& staging) {
  const Attributes attributes(frame.attrs);
  const std::vector<Buffer> results = describe(frame.rets);
  clear_ordering_result(frame.rets, staging);

  const std::string_view word = attributes.text("kind");
  const int process_set = attributes.index("process_set");
  const auto* known = std::find_if(std::begin(kKinds), std::end(kKinds),
                                   [&](const auto& pair) { return pair.first == word; });
  if (known == std::end(kKinds)) {
    const std::vector<Buffer> room = staging.room_for(results);
    Status status;
    if (word == "echo") {
      echo(staging.read(describe(frame.args)), room);
    } else {
      status = answer_query(word, process_set, room);
    }
    if (status.ok()) staging.write(room, results);
    return status;
  }

  const Kind kind = known->second;
  if (kind == Kind::kCompareWeights &&
      !world::count_step(std::string(attributes.text("name")), process_set)) {
    return {};
  }
  Request request = read_request(kind, attributes, frame.args);
  require(!moves_data(kind) || results.size() == request.inputs.size(),
          "Roundel's XLA call needs one result per tensor.");
  request.on_device = staging.stream() && moves_data(kind) && attributes.whole("tells_device", 0);
  if (staging.stream() && uses_nccl && suits_nccl(request, results)) {
    request.route = Route::kStream;
    request.token = reinterpret_cast<uintptr_t>(staging.stream());
    return run(std::move(request), results);
  }
  request.inputs = staging.read(request.inputs);
  const std::vector<Buffer> room = staging.room_for(results);
  const Status status = run(std::move(request), room);
  if (status.ok()) staging.write(room, results);
  return status;
}

ffi::Code code_of(Failure failure) {
  switch (failure) {
    case Failure::kBadArgument:
      return ffi::Code::kInvalidArgument;
    case Failure::kPrecondition:
      return ffi::Code::kFailedPrecondition;
    case Failure::kUnsupportedOp:
      return ffi::Code::kAborted;
    default:
      return ffi::Code::kUnknown;
  }
}

ffi::Error* make_error(const ffi::Api& api, ffi::Code code, const char* message) {
  ffi::CreateErrorArgs args{sizeof args, nullptr, message, code};
  return api.create_error(&args);
}

// Some versions of XLA accept only their own number. One that is newer than these declarations is
// told the truth, and decides for itself. Version 0.1 passes no `api` here.
void report_version(const ffi::Api* api, ffi::Metadata* metadata) {
  const int minor = api ? std::min(api->api_version.minor_version, ffi::kNewestMinorVersion)
                        : ffi::kOldestMinorVersion;
  metadata->api_version = {sizeof(ffi::Version), nullptr, 0, minor};
  metadata->traits = 0;
}

// `driver` is null on the CPU.
ffi::Error* handle(ffi::CallFrame* frame, const GpuDriver& (*driver)()) {
  if (frame->extension_start && frame->extension_start->type == ffi::kMetadataExtension) {
    const auto* extension = reinterpret_cast<ffi::MetadataExtension*>(frame->extension_start);
    report_version(frame->api, extension->metadata);
    return nullptr;
  }
  if (frame->stage != ffi::kExecuteStage) return nullptr;
  ffi::GetStreamArgs get{sizeof get, nullptr, frame->ctx, nullptr};
  if (ffi::Error* error = driver ? frame->api->get_stream(&get) : nullptr) return error;
  try {
    Staging staging = driver ? Staging(driver(), get.stream) : Staging();
    const Status status = execute(*frame, staging);
    if (status.ok()) return nullptr;
    return make_error(*frame->api, code_of(status.failure), status.message.c_str());
  } catch (const std::invalid_argument& error) {
    return make_error(*frame->api, ffi::Code::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return make_error(*frame->api, ffi::Code::kInternal, error.what());
  }
}

}  // namespace
}  // namespace roundel

using namespace roundel;

ffi::Error* roundel_xla_on_cpu(ffi::CallFrame* frame) { return handle(frame, nullptr); }
ffi::Error* roundel_xla_on_cuda(ffi::CallFrame* frame) { return handle(frame, GpuDriver::cuda); }
ffi::Error* roundel_xla_on_rocm(ffi::CallFrame* frame) { return handle(frame, GpuDriver::rocm); }

void roundel_xla_use_nccl(bool is_on) { uses_nccl = is_on; }

const char* roundel_xla_register(const ffi::Api* api, const char* target, const char* platform,
                                 ffi::Error* (*handler)(ffi::CallFrame*)) {
  ffi::RegisterArgs args{};
  args.struct_size = sizeof args;
  args.name = {target, std::strlen(target)};
  args.platform = {platform, std::strlen(platform)};
  args.execute = handler;
  ffi::Error* error = api->register_handler(&args);
  if (!error) return nullptr;

  thread_local std::string message;
  ffi::ReadErrorArgs read{sizeof read, nullptr, error, nullptr, ffi::Code::kUnknown};
  api->read_error(&read);
  message = read.message;
  ffi::DestroyErrorArgs destroy{sizeof destroy, nullptr, error};
  api->destroy_error(&destroy);
  return message.c_str();
}
