#include "engine/outputs.h"

#include <algorithm>
#include <stdexcept>

namespace roundel {
namespace {

Layout output_layout(const Match& match, size_t me, size_t tensor) {
  const Kind kind = match.parts[me].kind;
  const Layout& input = match.parts[me].tensors[tensor];
  if (kind == Kind::kAllreduce || kind == Kind::kBroadcast) return input;
  if (kind == Kind::kReducescatter) {
    return input.with_rows(share_of(input.rows(), me, match.parts.size()).count);
  }
  int64_t rows = 0;
  for (const Announcement& part : match.parts) {
    rows += gathers(kind) ? part.tensors[tensor].rows() : part.numbers[me];
  }
  return input.with_rows(rows);
}

}  // namespace

RowRange share_of(int64_t rows, size_t member, size_t member_count) {
  const int64_t index = member, least = rows / member_count, larger = rows % member_count;
  return {index * least + std::min(index, larger), least + (index < larger)};
}

void prepare_outputs(Operation& operation, const Match& match, int rank) {
  Request& request = operation.request;
  const size_t me = match.index_of(rank);
  if (request.kind == Kind::kAlltoall) {
    for (const Announcement& part : match.parts) {
      operation.received_splits.push_back(part.numbers[me]);
    }
  }
  for (size_t tensor = request.outputs.size(); tensor < request.inputs.size(); ++tensor) {
    Layout layout = output_layout(match, me, tensor);
    char* data = operation.allocate(tensor, layout);
    if (!data && layout.bytes() > 0) {
      throw std::runtime_error("there is no memory for a result of " +
                               std::to_string(layout.bytes()) + " bytes");
    }
    request.outputs.push_back({std::move(layout), data, {}});
  }
}

}  // namespace roundel
