// Declares Roundel's operations to TensorFlow: their inputs, attributes, shapes and kernels.
#include <dlfcn.h>

#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "bridges/tensorflow_kernels.h"

namespace roundel::tf {
namespace {

using Specs = std::vector<std::string>;

const std::string kTypes =
    "{bool, int8, uint8, int16, uint16, int32, uint32, int64, uint64, half, bfloat16, float, "
    "double, complex64, complex128}";

const Specs kCollectiveAttributes = {"process_set_id: int",     "reduce_op: int",
                                     "prescale_factor: float",  "postscale_factor: float",
                                     "root_rank: int",          "sends_weights: bool",
                                     "ignore_name_scope: bool", "per_iteration: bool",
                                     "given_name: string",      "labels: list(string) = []"};

const Specs kWatchAttributes = {"watch: string", "process_set_id: int",
                                "labels: list(string) = []"};

Specs operator+(Specs specs, const std::string& more) {
  specs.push_back(more);
  return specs;
}

auto owned(ShapeHandle* handle) {
  return std::unique_ptr<ShapeHandle, void (*)(ShapeHandle*)>(handle, api.DeleteShapeHandle);
}

auto input_shape(ShapeContext* context, int index, StatusHandle* status) {
  auto shape = owned(api.NewShapeHandle());
  api.ShapeInferenceContextGetInput(context, index, shape.get(), status);
  return shape;
}

void no_shapes(ShapeContext*, StatusHandle*) {}

void scalar_shape(ShapeContext* context, StatusHandle* status) {
  api.ShapeInferenceContextSetOutput(context, 0,
                                     owned(api.ShapeInferenceContextScalar(context)).get(), status);
}

void same_shapes(ShapeContext* context, StatusHandle* status) {
  for (int i = 0; i < api.ShapeInferenceContextNumInputs(context); ++i) {
    api.ShapeInferenceContextSetOutput(context, i, input_shape(context, i, status).get(), status);
  }
}

// Each output is like its input, but for the number of rows. A scalar counts as one row.
void shapes_with_any_rows(ShapeContext* context, StatusHandle* status) {
  for (int i = 0; i < api.ShapeInferenceContextNumInputs(context); ++i) {
    const auto input = input_shape(context, i, status);
    const auto row = owned(api.NewShapeHandle());
    const auto output = owned(api.ShapeInferenceContextVectorFromSize(context, -1));
    if (api.ShapeInferenceContextRank(context, input.get()) != 0) {
      api.ShapeInferenceContextSubshape(context, input.get(), 1,
                                        std::numeric_limits<int64_t>::max(), row.get(), status);
      api.ShapeInferenceContextConcatenateShapes(context, output.get(), row.get(), output.get(),
                                                 status);
    }
    api.ShapeInferenceContextSetOutput(context, i, output.get(), status);
  }
}

void scattered_shapes(ShapeContext* context, StatusHandle* status) {
  for (int i = 0; i < api.ShapeInferenceContextNumInputs(context); ++i) {
    if (api.ShapeInferenceContextRank(context, input_shape(context, i, status).get()) == 0) {
      return api.SetStatus(status, Code::kInvalidArgument,
                           "reducescatter deals out rows, and a scalar has none. Use allreduce.");
    }
  }
  shapes_with_any_rows(context, status);
}

struct Definition {
  const char* name;
  Specs inputs, outputs, attributes;
  ShapeFunction shapes;
  CreateFunction create_on_host, create_on_device;
  ComputeFunction compute = nullptr;  // Null for what goes through the engine.
};

template <Kind kind, bool on_device>
void* create_for(Construction* construction) {
  Node* node = create_collective(construction, kind);
  node->request.on_device = on_device && moves_data(kind);
  return node;
}

template <Kind kind>
Definition collective(const char* name, ShapeFunction shapes) {
  return {name,
          {"inputs: T"},
          {"outputs: T"},
          kCollectiveAttributes + ("T: list(" + kTypes + ")"),
          shapes,
          create_for<kind, false>,
          create_for<kind, true>};
}

std::vector<Definition> definitions() {
  const CreateFunction watch = [](Construction* c) -> void* { return create_watch(c); };
  const CreateFunction query = [](Construction* c) -> void* { return create_query(c); };
  const CreateFunction join = create_for<Kind::kJoin, false>;
  const Specs weights = kWatchAttributes + ("T: list(" + kTypes + ")");
  // clang-format off
  return {
      collective<Kind::kAllreduce>("RoundelAllreduce", same_shapes),
      collective<Kind::kBroadcast>("RoundelBroadcast", same_shapes),
      collective<Kind::kAllgather>("RoundelAllgather", shapes_with_any_rows),
      collective<Kind::kSparseGather>("RoundelSparseGather", shapes_with_any_rows),
      collective<Kind::kReducescatter>("RoundelReducescatter", scattered_shapes),
      {"RoundelAlltoall", {"input: T", "splits: int32"}, {"output: T", "received_splits: int32"},
       kCollectiveAttributes + ("T: " + kTypes), shapes_with_any_rows,
       create_for<Kind::kAlltoall, false>, create_for<Kind::kAlltoall, true>},
      {"RoundelJoin", {}, {"last_rank: int32"}, {}, scalar_shape, join, join},
      {"RoundelCompareWeights", {"weights: T"}, {}, weights, no_shapes, watch, watch},
      // Counts a step unless a condition is 0, and says whether to compare the weights.
      {"RoundelCountStep", {"conditions: N * float"}, {"due: bool"},
       kWatchAttributes + "N: int >= 0", scalar_shape, watch, watch, run_count_step},
      // Whether the weights differ from those that it last saw for this watch.
      {"RoundelHasChanged", {"weights: T"}, {"changed: float"}, weights, scalar_shape, watch, watch,
       run_has_changed},
      {"RoundelQuery", {}, {"answer: int32"},
       {"question: {'rank', 'local_rank', 'local_size', 'size', 'included', 'index'}",
        "process_set_id: int"}, scalar_shape, query, query, run_query},
  };
  // clang-format on
}

void register_op(const Definition& op, StatusHandle* status) {
  OpBuilder* builder = api.NewOpDefinitionBuilder(op.name);
  for (const auto& spec : op.attributes) api.OpDefinitionBuilderAddAttr(builder, spec.c_str());
  for (const auto& spec : op.inputs) api.OpDefinitionBuilderAddInput(builder, spec.c_str());
  for (const auto& spec : op.outputs) api.OpDefinitionBuilderAddOutput(builder, spec.c_str());
  // Graph optimisers fold, merge and drop stateless nodes, and not alike on all ranks.
  api.OpDefinitionBuilderSetIsStateful(builder, true);
  api.OpDefinitionBuilderSetShapeInferenceFunction(builder, op.shapes);
  api.RegisterOpDefinition(builder, status);
}

// On an accelerator every argument is in host memory: TensorFlow copies it, in its stream's order.
void register_kernel(const Definition& op, const std::string& device, StatusHandle* status) {
  const CreateFunction create = device == "CPU" ? op.create_on_host : op.create_on_device;
  const DeleteFunction destroy = [](void* node) { delete static_cast<Node*>(node); };
  KernelBuilder* builder =
      op.compute
          ? api.NewKernelBuilder(op.name, device.c_str(), create, op.compute, destroy)
          : api.NewAsyncKernelBuilder(op.name, device.c_str(), create, run_collective, destroy);
  if (device != "CPU") {
    for (const Specs* arguments : {&op.inputs, &op.outputs}) {
      for (const auto& spec : *arguments) {
        api.KernelBuilder_HostMemory(builder, spec.substr(0, spec.find(':')).c_str());
      }
    }
  }
  api.RegisterKernelBuilder(op.name, builder, status);
}

}  // namespace

// Finds the C API of the TensorFlow that is loaded. Returns what is missing, or null.
extern "C" __attribute__((visibility("default"))) const char* roundel_tensorflow_connect(
    bool done_is_borrowed) {
  constexpr const char* kLibrary = "libtensorflow_framework.so.2";
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD);
  if (!library) return kLibrary;
#define ROUNDEL_TF_FIND(result, name, parameters)                               \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, "TF_" #name)); \
  if (!api.name) return "TF_" #name;
  ROUNDEL_TF_FUNCTIONS(ROUNDEL_TF_FIND)
#undef ROUNDEL_TF_FIND
  api.done_is_borrowed = done_is_borrowed;
  return nullptr;
}

// tensorflow_loader.cpp calls this from within `tf.load_op_library`, which reports any error.
extern "C" __attribute__((visibility("default"))) void roundel_tensorflow_register() {
  if (!api.DeleteTensor) return;
  const OwnedStatus status;
  for (const Definition& op : definitions()) {
    register_op(op, status);
    for (const char* device : {"CPU", "GPU", "XPU"}) register_kernel(op, device, status);
  }
}

}  // namespace roundel::tf
