// `tf.load_op_library` wraps only the operations that are registered while it loads a library, and
// `_native` is loaded already. So this second library, once loaded, has `_native` register them.
#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <string>
#include <vector>

namespace {

int note_native_module(dl_phdr_info* library, size_t, void* paths) {
  if (std::strstr(library->dlpi_name, "/_native.")) {
    static_cast<std::vector<std::string>*>(paths)->emplace_back(library->dlpi_name);
  }
  return 0;
}

__attribute__((constructor)) void register_operations() {
  std::vector<std::string> paths;
  dl_iterate_phdr(note_native_module, &paths);
  for (const std::string& path : paths) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
    if (void* function = library ? dlsym(library, "roundel_tensorflow_register") : nullptr) {
      return reinterpret_cast<void (*)()>(function)();
    }
  }
}

}  // namespace
