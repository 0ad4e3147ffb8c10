#include "engine/operation.h"

#include <utility>

namespace roundel {

const char* name_of(Kind kind) {
  constexpr const char* kNames[kKindCount] = {"allreduce",
                                              "allgather",
                                              "broadcast",
                                              "alltoall",
                                              "reducescatter",
                                              "sparse_gather",
                                              "barrier",
                                              "join",
                                              "compare_weights",
                                              "add_process_set",
                                              "remove_process_set",
                                              "share",
                                              "open_group",
                                              "leave_group",
                                              "shutdown",
                                              "seal",
                                              "timeline",
                                              "probe",
                                              "status"};
  return kNames[static_cast<int>(kind)];
}

std::string full_name(Kind kind, std::string_view name) {
  const std::string_view prefix = name_of(kind);
  std::string text(prefix.size() + 1 + name.size(), '.');
  prefix.copy(text.data(), prefix.size());
  name.copy(text.data() + prefix.size() + 1, name.size());
  return text;
}

std::string Signature::title() const {
  std::string title = name_of(kind);
  if (!name.empty() && name != title) {
    // Python puts the kind before a name, and users never typed that.
    size_t start = name.rfind("grouped_" + title + ".", 0) == 0 ? title.size() + 9
                   : name.rfind(title + ".", 0) == 0            ? title.size() + 1
                                                                : 0;
    title += " \"" + name.substr(start) + "\"";
  }
  if (is_group(process_set)) return title + " in process group " + std::to_string(-process_set);
  return process_set == 0 ? title : title + " in process set " + std::to_string(process_set);
}

void Operation::refuse(Status reason) {
  status = std::move(reason);
  done_ = true;
  if (on_done) std::exchange(on_done, nullptr)();
}

}  // namespace roundel
