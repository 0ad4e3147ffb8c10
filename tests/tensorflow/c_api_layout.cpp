// Compiles only if csrc/bridges/tensorflow_api.h agrees with TensorFlow's own headers.
#include <cstddef>
#include <type_traits>

#include "bridges/tensorflow_api.h"
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

namespace ours = roundel::tf;

// A type as the calling convention sees it: handles lose their names, and enums become int.
template <typename T, bool = std::is_enum_v<T>>
struct Plain {
  using type = T;
};
template <typename T>
struct Plain<T, true> {
  using type = std::make_signed_t<std::underlying_type_t<T>>;
};
template <typename T>
struct Plain<T*, false> {
  using type = std::conditional_t<std::is_class_v<T>, void*, typename Plain<T>::type*>;
};
template <typename Result, typename... Parameters>
struct Plain<Result (*)(Parameters...), false> {
  using type = typename Plain<Result>::type (*)(typename Plain<Parameters>::type...);
};
template <>
struct Plain<TF_StringView> {
  using type = ours::StringView;
};

static_assert(sizeof(TF_StringView) == sizeof(ours::StringView));
static_assert(offsetof(TF_StringView, len) == offsetof(ours::StringView, len));

#define SAME_VALUE(our_name, name, value) static_assert(TF_##name == value, #name);
ROUNDEL_TF_CODES(SAME_VALUE)
ROUNDEL_TF_DTYPES(SAME_VALUE)

#define SAME_TYPE(result, name, parameters)                                                      \
  static_assert(                                                                                 \
      std::is_same_v<Plain<decltype(&TF_##name)>::type, Plain<decltype(ours::Api::name)>::type>, \
      #name);
ROUNDEL_TF_FUNCTIONS(SAME_TYPE)
