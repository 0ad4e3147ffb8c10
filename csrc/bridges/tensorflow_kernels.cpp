#include "bridges/tensorflow_kernels.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "bridges/world.h"

namespace roundel::tf {
namespace {

// What a query gives for an id that no set has.
constexpr int32_t kUnknownSet = -3;

// The definition of each operation guarantees its attributes, so reading them can't fail.
class Attributes {
 public:
  explicit Attributes(Construction* construction) : construction_(construction) {}

  int64_t integer(const char* name) const {
    int64_t value = 0;
    api.OpKernelConstruction_GetAttrInt64(construction_, name, &value, status_);
    return value;
  }

  float real(const char* name) const {
    float value = 0;
    api.OpKernelConstruction_GetAttrFloat(construction_, name, &value, status_);
    return value;
  }

  bool flag(const char* name) const {
    unsigned char value = 0;
    api.OpKernelConstruction_GetAttrBool(construction_, name, &value, status_);
    return value;
  }

  std::string text(const char* name) const {
    int32_t count = 0, bytes = 0;
    api.OpKernelConstruction_GetAttrSize(construction_, name, &count, &bytes, status_);
    std::string value(bytes, '\0');
    api.OpKernelConstruction_GetAttrString(construction_, name, value.data(), bytes, status_);
    return value;
  }

  std::vector<std::string> texts(const char* name) const {
    int32_t count = 0, bytes = 0;
    api.OpKernelConstruction_GetAttrSize(construction_, name, &count, &bytes, status_);
    if (count <= 0) return {};
    std::string storage(bytes, '\0');
    std::vector<char*> starts(count);
    std::vector<size_t> lengths(count);
    api.OpKernelConstruction_GetAttrStringList(construction_, name, starts.data(), lengths.data(),
                                               count, storage.data(), bytes, status_);
    std::vector<std::string> values;
    for (int i = 0; i < count; ++i) values.emplace_back(starts[i], lengths[i]);
    return values;
  }

 private:
  Construction* construction_;
  OwnedStatus status_;
};

// Inlining turns "x" into "while/body/_17/x", where the number depends on the rest of the graph,
// which ranks needn't share. It is left out.
std::string name_of_node(Construction* construction, bool ignore_scope) {
  const StringView view = api.OpKernelConstruction_GetName(construction);
  std::string_view rest(view.data, view.len);
  std::string name;
  for (size_t slash; (slash = rest.find('/')) != rest.npos; rest.remove_prefix(slash + 1)) {
    const bool is_counter = rest[0] == '_' && rest.find_first_not_of("0123456789", 1) == slash;
    if (!ignore_scope && !is_counter) name += rest.substr(0, slash + 1);
  }
  return name.append(rest);
}

DType dtype_of(DataType type) {
  switch (type) {
#define ROUNDEL_TF_CASE(ours, theirs, value) \
  case DataType::ours:                       \
    return DType::ours;
    ROUNDEL_TF_DTYPES(ROUNDEL_TF_CASE)
#undef ROUNDEL_TF_CASE
  }
  __builtin_unreachable();  // The definitions of the operations allow no other type.
}

DataType type_of(DType dtype) {
#define ROUNDEL_TF_MATCH(ours, theirs, value) \
  if (dtype == DType::ours) return DataType::ours;
  ROUNDEL_TF_DTYPES(ROUNDEL_TF_MATCH)
#undef ROUNDEL_TF_MATCH
  __builtin_unreachable();  // An output has the type of its input.
}

Code code_of(Failure failure) {
  switch (failure) {
    case Failure::kBadArgument:
      return Code::kInvalidArgument;
    case Failure::kPrecondition:
      return Code::kFailedPrecondition;
    case Failure::kUnsupportedOp:
      return Code::kAborted;
    default:
      return Code::kUnknown;
  }
}

// One run of a node. TensorFlow holds the inputs and outputs until the run is over, so their
// handles are dropped at once.
class Run {
 public:
  explicit Run(Context* context) : context_(context) {}

  std::vector<Buffer> inputs() const {
    std::vector<Buffer> buffers(api.NumInputs(context_));
    for (size_t i = 0; i < buffers.size(); ++i) {
      Tensor* tensor = nullptr;
      api.GetInput(context_, i, &tensor, status_);
      buffers[i].dtype = dtype_of(api.TensorType(tensor));
      buffers[i].shape.resize(api.NumDims(tensor));
      for (size_t d = 0; d < buffers[i].shape.size(); ++d) buffers[i].shape[d] = api.Dim(tensor, d);
      buffers[i].data = release(tensor);
    }
    return buffers;
  }

  char* allocate(int index, const Layout& layout) const {
    return release(api.AllocateOutput(context_, index, type_of(layout.dtype), layout.shape.data(),
                                      layout.shape.size(), layout.bytes(), status_));
  }

  // The input's own memory if no other node needs it, and otherwise new memory.
  char* reuse_input(int index, const Layout& layout) const {
    int reused;
    return release(api.ForwardInputOrAllocateOutput(context_, &index, 1, index, layout.shape.data(),
                                                    layout.shape.size(), &reused, status_));
  }

  template <typename T>
  void set_scalar(DType dtype, T value) const {
    if (char* data = allocate(0, {dtype, {}})) std::memcpy(data, &value, sizeof value);
  }

  void fail(const Status& status) const {
    api.SetStatus(status_, code_of(status.failure), status.message.c_str());
    api.OpKernelContext_Failure(context_, status_);
  }

 private:
  char* release(Tensor* tensor) const {
    if (!tensor) {
      api.OpKernelContext_Failure(context_, status_);
      return nullptr;
    }
    char* data = static_cast<char*>(api.TensorData(tensor));
    api.DeleteTensor(tensor);
    return data;
  }

  Context* context_;
  OwnedStatus status_;
};

std::function<void()> keep(Done* done) {
  if (api.done_is_borrowed) return std::move(*reinterpret_cast<std::function<void()>*>(done));
  return [done] { api.RunAsyncOpKernelDoneCallback(done); };
}

class GraphOperation final : public Operation {
 public:
  GraphOperation(const Node& node, Context* context, Done* done)
      : run_(context), done_(keep(done)) {
    request = node.request;
    request.inputs = run_.inputs();
    if (const uint64_t frame = node.per_iteration ? api.GetFrameId(context) : 0) {
      request.name += " (iteration " + std::to_string(api.GetIterId(context)) + " of loop " +
                      std::to_string(frame) + ")";
    }
    on_done = [this] { finish(); };
  }

  char* allocate(size_t index, const Layout& layout) override {
    return run_.allocate(index, layout);
  }

  // False if the run has failed.
  bool prepare() {
    if (request.kind == Kind::kAlltoall) return take_splits();
    if (request.kind == Kind::kAllreduce || request.kind == Kind::kBroadcast) return make_outputs();
    return true;
  }

  void abandon() { done_(); }

 private:
  // With outputs at hand the engine needn't call back, and may work in place.
  bool make_outputs() {
    request.outputs = request.inputs;
    for (size_t i = 0; i < request.outputs.size(); ++i) {
      Buffer& output = request.outputs[i];
      output.data = run_.reuse_input(i, output);
      if (!output.data && output.bytes()) return false;
    }
    return true;
  }

  // They are the last input, and are empty for equal shares.
  bool take_splits() {
    const Buffer& splits = request.inputs.back();
    if (splits.shape.size() != 1) {
      run_.fail({Failure::kBadArgument, request.title() + ": splits must be a vector, but has " +
                                            std::to_string(splits.shape.size()) + " axes."});
      return false;
    }
    const auto* first = reinterpret_cast<const int32_t*>(splits.data);
    if (const size_t count = element_count(splits.shape)) {
      request.numbers.emplace(first, first + count);
    }
    request.inputs.pop_back();
    return true;
  }

  void finish() {
    if (!status.ok()) {
      run_.fail(status);
    } else if (request.kind == Kind::kJoin) {
      run_.set_scalar<int32_t>(DType::kInt32, value);
    } else if (request.kind == Kind::kAlltoall) {
      const Layout layout{DType::kInt32, {static_cast<int64_t>(received_splits.size())}};
      if (auto* data = reinterpret_cast<int32_t*>(run_.allocate(1, layout))) {
        std::copy(received_splits.begin(), received_splits.end(), data);
      }
    }
    done_();
  }

  Run run_;
  std::function<void()> done_;
};

}  // namespace

Node* create_collective(Construction* construction, Kind kind) {
  auto* node = new Node;
  Request& request = node->request;
  request.kind = kind;
  if (kind == Kind::kJoin) return node;
  const Attributes attributes(construction);
  request.name = name_of_node(construction, attributes.flag("ignore_name_scope"));
  request.process_set = attributes.integer("process_set_id");
  request.op = static_cast<ReduceOp>(attributes.integer("reduce_op"));
  request.prescale = attributes.real("prescale_factor");
  request.postscale = attributes.real("postscale_factor");
  request.root = attributes.integer("root_rank");
  request.sends_weights = attributes.flag("sends_weights");
  request.labels = attributes.texts("labels");
  node->per_iteration = attributes.flag("per_iteration");
  return node;
}

Node* create_watch(Construction* construction) {
  const Attributes attributes(construction);
  auto* node = new Node;
  node->request.kind = Kind::kCompareWeights;
  node->request.name = attributes.text("watch");
  node->request.process_set = attributes.integer("process_set_id");
  node->request.labels = attributes.texts("labels");
  return node;
}

Node* create_query(Construction* construction) {
  const Attributes attributes(construction);
  auto* node = new Node;
  node->question = attributes.text("question");
  node->request.process_set = attributes.integer("process_set_id");
  return node;
}

void run_collective(void* node, Context* context, Done* done) {
  const auto operation = std::make_shared<GraphOperation>(*static_cast<Node*>(node), context, done);
  if (!operation->prepare()) return operation->abandon();
  world::submit(operation);
}

void run_count_step(void* node, Context* context) {
  const Request& watch = static_cast<Node*>(node)->request;
  const Run run(context);
  const auto inputs = run.inputs();
  const bool stepped = std::all_of(inputs.begin(), inputs.end(), [](const Buffer& condition) {
    return condition.bytes() && *reinterpret_cast<const float*>(condition.data) != 0;
  });
  run.set_scalar(DType::kBool, stepped && world::count_step(watch.name, watch.process_set));
}

void run_has_changed(void* node, Context* context) {
  static std::mutex mutex;
  static auto& last_seen = *new std::unordered_map<std::string, size_t>;

  const Run run(context);
  size_t hash = 0;
  for (const Buffer& input : run.inputs()) {
    hash = hash * 31 + std::hash<std::string_view>()({input.data, input.bytes()});
  }
  const Request& watch = static_cast<Node*>(node)->request;
  const std::lock_guard lock(mutex);
  size_t& last =
      last_seen.try_emplace(std::to_string(watch.process_set) + watch.name, hash).first->second;
  run.set_scalar<float>(DType::kFloat32, last != hash);
  last = hash;
}

void run_query(void* opaque, Context* context) {
  const Node& node = *static_cast<Node*>(opaque);
  const Run run(context);
  const auto answer = [&](int32_t value) { run.set_scalar(DType::kInt32, value); };
  const auto place = world::place();
  if (!place) return run.fail(world::not_initialized());
  if (node.question == "rank") return answer(place->rank);
  if (node.question == "local_rank") return answer(place->local_rank);
  if (node.question == "local_size") return answer(place->local_size);

  const auto ranks = world::process_set(node.request.process_set);
  if (!ranks) return answer(kUnknownSet);
  const auto self = std::find(ranks->begin(), ranks->end(), place->rank);
  if (node.question == "included") return answer(self != ranks->end());
  answer(node.question == "size" ? ranks->size() : self - ranks->begin());
}

}  // namespace roundel::tf
