#include "engine/checks.h"

#include <algorithm>
#include <cmath>

#include "engine/text.h"

namespace roundel {
namespace {

using std::to_string;

constexpr size_t kLongestName = 1 << 16;
// In bytes and in rows. Sums over all ranks then stay within 64 bits.
constexpr double kLargestTensor = 0x1p50;

Status error(const Signature& signature, const std::string& text,
             Failure failure = Failure::kBadArgument) {
  return {failure, signature.title() + ": " + text};
}

bool contains(const std::vector<int>& members, int rank) {
  return std::binary_search(members.begin(), members.end(), rank);
}

Status check_reduction(const Request& request) {
  const ReduceOp op = request.op;
  if (request.kind == Kind::kReducescatter && op != ReduceOp::kSum && op != ReduceOp::kAverage) {
    return error(request, std::string("the op must be Sum or Average, not ") + name_of(op) + ".",
                 Failure::kUnsupportedOp);
  }
  if (!std::isfinite(request.prescale) || !std::isfinite(request.postscale)) {
    return error(request, "the scale factors must be finite, not " + number_text(request.prescale) +
                              " and " + number_text(request.postscale) + ".");
  }
  bool scales = op == ReduceOp::kAverage || request.prescale != 1 || request.postscale != 1;
  for (const Buffer& input : request.inputs) {
    if (input.dtype == DType::kBool && scales) {
      return error(request,
                   "bool can't be averaged or scaled. Use op=Max for \"any\" or op=Min for "
                   "\"all\", or convert it to a number.");
    }
    bool orders = op == ReduceOp::kMin || op == ReduceOp::kMax;
    if ((orders && is_complex(input.dtype)) ||
        (op == ReduceOp::kAdasum && !is_real_float(input.dtype))) {
      return error(request,
                   std::string(name_of(op)) + " is not defined for " + name_of(input.dtype) + ".");
    }
  }
  return {};
}

Status check_splits(Request& request, int64_t member_count) {
  if (request.inputs.size() != 1) return error(request, "it takes exactly one tensor.");
  const int64_t rows = request.inputs[0].rows();
  if (!request.numbers || request.numbers->empty()) {
    if (rows % member_count != 0) {
      return error(request, to_string(rows) + " rows can't be split equally among " +
                                to_string(member_count) + " ranks. Pass `splits`.");
    }
    request.numbers.emplace(member_count, rows / member_count);
  }
  const std::vector<int64_t>& splits = *request.numbers;
  if (static_cast<int64_t>(splits.size()) != member_count) {
    return error(request, "splits must have one entry for each of the " + to_string(member_count) +
                              " ranks, not " + to_string(splits.size()) + ".");
  }
  int64_t rows_left = rows;
  for (int64_t split : splits) {
    if (split < 0 || split > rows_left) {
      return error(request, "splits must be 0 or more, and add up to at most the tensor's " +
                                to_string(rows) + " rows. They are " + to_text(splits) + ".");
    }
    if (split > INT32_MAX) {
      return error(request, "received splits are int32, so " + to_string(split) +
                                " rows can't go to one rank. Reshape the tensor into longer rows.");
    }
    rows_left -= split;
  }
  return {};
}

bool is_too_large(const Layout& layout) {
  double bytes = size_of(layout.dtype);
  for (int64_t length : layout.shape) bytes *= length;
  return bytes > kLargestTensor || layout.rows() > kLargestTensor;
}

// A strided view may lie between the elements of another, so only its first element counts.
bool overlap(const std::vector<Buffer>& buffers) {
  if (buffers.size() < 2) return false;
  std::vector<std::pair<const char*, size_t>> spans;
  for (const Buffer& each : buffers) {
    if (each.bytes()) spans.emplace_back(each.data, each.strides.empty() ? each.bytes() : 1);
  }
  std::sort(spans.begin(), spans.end());
  return std::adjacent_find(spans.begin(), spans.end(), [](const auto& a, const auto& b) {
           return a.first + a.second > b.first;
         }) != spans.end();
}

bool lack_memory(const std::vector<Buffer>& buffers) {
  return std::any_of(buffers.begin(), buffers.end(),
                     [](const Buffer& each) { return !each.data && each.bytes() > 0; });
}

Status check_buffers(Request& request) {
  bool keeps_layout = request.kind == Kind::kAllreduce || request.kind == Kind::kBroadcast;
  if (!request.outputs.empty() && request.outputs.size() != request.inputs.size()) {
    return error(request, "the outputs don't fit the inputs.");
  }
  for (Buffer& input : request.inputs) {
    if (is_too_large(input)) {
      return error(request, "the shape " + to_text(input.shape) + " is beyond the limit of 1 PiB.");
    }
    input.simplify();
    bool cuts_rows = request.kind == Kind::kReducescatter || request.kind == Kind::kAlltoall;
    if (cuts_rows && input.shape.empty()) {
      return error(request, "a scalar has no rows to hand out. Give it at least one dimension.");
    }
  }
  for (size_t i = 0; i < request.outputs.size(); ++i) {
    Buffer& output = request.outputs[i];
    output.simplify();
    if (output.dtype != request.inputs[i].dtype ||
        (keeps_layout && output.shape != request.inputs[i].shape)) {
      return error(request, "the outputs don't fit the inputs.");
    }
    if (output.overlaps_itself()) {
      return error(request,
                   "several elements of the tensor share their memory, as in an expanded view, "
                   "so it can't be overwritten. Pass a copy.");
    }
  }
  if (request.route == Route::kHost &&
      (lack_memory(request.inputs) || lack_memory(request.outputs))) {
    return error(request,
                 "the tensor has no memory, as under FakeTensorMode or torch.func.functionalize.");
  }
  if (request.kind == Kind::kAllreduce && request.route != Route::kTorch &&
      overlap(request.outputs)) {
    return error(request,
                 "two tensors of the group share their memory, which would be reduced twice. List "
                 "it once, or pass a copy.");
  }
  return {};
}

Status check_new_process_set(const Request& request, int world_size) {
  const std::vector<int64_t>& ranks = request.numbers.value();
  bool increasing =
      std::adjacent_find(ranks.begin(), ranks.end(), std::greater_equal<>()) == ranks.end();
  if (ranks.empty() || !increasing || ranks.front() < 0 || ranks.back() >= world_size) {
    return error(request, "a process set needs one or more different ranks from 0 to " +
                              to_string(world_size - 1) + ", not " + to_text(ranks) + ".");
  }
  return {};
}

// Finds the first thing on which the parts differ.
class Comparison {
 public:
  explicit Comparison(const Match& match) : match_(match), parts_(match.parts) {}

  // `same` is cheap. `text` runs only for the message.
  template <class Same, class Text>
  void require(const char* what, const char* advice, Same same, Text text,
               const std::string& where = "") {
    if (!status.ok()) return;
    if (std::all_of(parts_.begin() + 1, parts_.end(),
                    [&](const Announcement& part) { return same(parts_[0], part); })) {
      return;
    }
    status = error(
        parts_[0],
        "Mismatched " + (what + where) + ". " + who_said_what(match_, "sent", text) + ". " + advice,
        Failure::kPrecondition);
  }

  template <class Field, class Text>
  void require_field(const char* what, const char* advice, Field field, Text text) {
    require(
        what, advice, [=](const auto& a, const auto& b) { return a.*field == b.*field; },
        [=](const Announcement& part) { return std::string(text(part.*field)); });
  }

  Status status;

 private:
  const Match& match_;
  const std::vector<Announcement>& parts_;
};

bool same_rows(const Layout& a, const Layout& b) {
  if (a.shape.empty() || b.shape.empty()) return a.shape.size() <= 1 && b.shape.size() <= 1;
  return std::equal(a.shape.begin() + 1, a.shape.end(), b.shape.begin() + 1, b.shape.end());
}

void compare_tensors(Comparison& comparison, const Match& match,
                     const std::vector<std::string>& labels) {
  const Announcement& first = match.parts[0];
  bool fixed = std::any_of(match.parts.begin(), match.parts.end(),
                           [](const Announcement& part) { return part.equal_shapes; });
  bool ragged = gathers(first.kind) || first.kind == Kind::kAlltoall;
  const char* advice = !ragged ? "Every rank must build the same model."
                       : fixed ? "In a compiled function, every rank must send the same shape."
                               : "Only the first dimension may differ.";
  comparison.require(
      "groups", "Every rank must put the same tensors in a group.",
      [](const auto& a, const auto& b) { return a.tensors.size() == b.tensors.size(); },
      [](const auto& part) { return to_string(part.tensors.size()) + " tensors"; });
  for (size_t i = 0; i < first.tensors.size() && comparison.status.ok(); ++i) {
    auto is_same = [&](const Announcement& part) { return part.tensors[i] == first.tensors[i]; };
    if (std::all_of(match.parts.begin(), match.parts.end(), is_same)) continue;
    const std::string where = i < labels.size() ? " in \"" + labels[i] + "\""
                              : first.tensors.size() > 1
                                  ? " in tensor " + to_string(i + 1) + " of the group"
                                  : "";
    comparison.require(
        "dtypes", "Every rank must use the same dtype.",
        [=](const auto& a, const auto& b) { return a.tensors[i].dtype == b.tensors[i].dtype; },
        [=](const auto& part) { return std::string(name_of(part.tensors[i].dtype)); }, where);
    comparison.require(
        "shapes", advice,
        [=](const auto& a, const auto& b) {
          return ragged && !fixed ? same_rows(a.tensors[i], b.tensors[i])
                                  : a.tensors[i].shape == b.tensors[i].shape;
        },
        [=](const auto& part) { return to_text(part.tensors[i].shape); }, where);
  }
}

Status check_joined(const Match& match) {
  const Announcement& first = match.parts[0];
  bool goes_on = first.kind == Kind::kAllreduce || first.kind == Kind::kSparseGather ||
                 first.kind == Kind::kBarrier || first.kind == Kind::kCompareWeights;
  if (goes_on || match.has_everyone()) return {};
  std::vector<int> joined;
  for (int rank : *match.members) {
    if (!match.has_part(rank)) joined.push_back(rank);
  }
  return error(first,
               "it can't run without " + ranks_text(joined, *match.hosts) +
                   ", which called join(). Until all ranks have joined, only allreduce works.",
               Failure::kPrecondition);
}

}  // namespace

Status check_membership(const Signature& signature, int rank, const Members& members) {
  if (!members) return error(signature, "there is no such process set.");
  if (contains(*members, rank)) return {};
  return error(signature, "rank " + to_string(rank) + " is not in the set, which has " +
                              ranks_text(*members) + ".");
}

Status check_request(Request& request, int rank, int world_size, const Members& members) {
  if (request.name.size() > kLongestName) {
    request.name.resize(40);
    return error(request, "a name may have at most " + to_string(kLongestName) + " bytes.");
  }
  if (Status status = check_membership(request, rank, members); !status.ok()) return status;
  if (Status status = check_buffers(request); !status.ok()) return status;
  if (request.kind != Kind::kBroadcast) request.root = 0;
  if (reduces(request.kind)) return check_reduction(request);
  request.op = ReduceOp::kSum;
  request.prescale = request.postscale = 1;
  if (request.kind == Kind::kAlltoall) return check_splits(request, members->size());
  if (request.kind == Kind::kAddProcessSet) return check_new_process_set(request, world_size);
  if (request.kind == Kind::kBroadcast && !contains(*members, request.root)) {
    return error(request, "the root must be one of " + ranks_text(*members) + ", not " +
                              to_string(request.root) + ".");
  }
  return {};
}

Status check_agreement(const Match& match, const std::vector<std::string>& labels) {
  constexpr const char* kSameArguments = "Every rank must pass the same arguments.";
  auto name = [](auto value) { return name_of(value); };
  Comparison comparison(match);
  comparison.require_field("operations",
                           match.parts[0].name.empty()
                               ? "Every rank must call the same operations in the same order."
                               : "A name must mean one operation on all ranks.",
                           &Signature::kind, name);
  const Kind kind = match.parts[0].kind;
  if (kind == Kind::kAddProcessSet || kind == Kind::kRemoveProcessSet) {
    comparison.require_field("process sets", kSameArguments, &Announcement::numbers,
                             to_text<std::vector<int64_t>>);
    if (!comparison.status.ok()) return {Failure::kBadArgument, comparison.status.message};
  }
  if (moves_data(kind)) {
    comparison.require_field("ops", kSameArguments, &Signature::op, name);
    comparison.require_field("prescale factors", kSameArguments, &Signature::prescale, number_text);
    comparison.require_field("postscale factors", kSameArguments, &Signature::postscale,
                             number_text);
    comparison.require_field("roots", kSameArguments, &Signature::root,
                             [](int root) { return "root_rank " + to_string(root); });
    comparison.require_field("devices", "Every rank must use the same kind of device.",
                             &Signature::on_device,
                             [](bool on_device) { return on_device ? "GPU data" : "CPU data"; });
    compare_tensors(comparison, match, labels);
    comparison.require_field(
        "ways off the device",
        "Every rank must use the same framework, and with NCCL all or none must compile.",
        &Signature::route,
        [](Route route) { return route == Route::kHost ? "through host memory" : "directly"; });
  }
  return comparison.status.ok() ? check_joined(match) : comparison.status;
}

}  // namespace roundel
