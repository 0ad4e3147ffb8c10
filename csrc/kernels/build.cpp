// Compiled once per instruction set, with ROUNDEL_BUILD as its name.
#include "kernels/loops.h"

#define ROUNDEL_QUOTE(name) #name
#define ROUNDEL_TEXT(name) ROUNDEL_QUOTE(name)

namespace roundel::builds {

extern const Kernels ROUNDEL_BUILD;
const Kernels ROUNDEL_BUILD = kernels_named(ROUNDEL_TEXT(ROUNDEL_BUILD));

}  // namespace roundel::builds
