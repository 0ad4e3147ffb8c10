// The XLA custom call that runs collective operations from compiled programs. It serves JAX and
// TensorFlow's XlaCallModule, and blocks until its operation is done. On a GPU it copies through
// host memory, on XLA's stream, unless NCCL is in use and suits the operation.
//
// Target      "roundel", with api_version = 4 (typed FFI) and has_side_effect = true.
// Operands    The tensors, then the ordering operand.
// Results     As in the table, then the ordering result.
// Layouts     Row-major. The call must say so: on a GPU, XLA would choose others.
// Ordering    XLA reorders independent calls, differently on each rank. So every call takes the
//             ordering result of the call before it. That is a token or a small tensor of any type;
//             its value is ignored, and the result is zero.
//
//   kind                              tensors   results
//   allreduce, broadcast              1 or more One per tensor, of its type. May alias it.
//   allgather, sparse_gather,         1 or more One per tensor, with the rows that will arrive.
//     reducescatter
//   alltoall                          1         The rows that will arrive.
//   barrier                           none      none
//   join                              none      tensor<i32>: the last rank to join
//   compare_weights                   weights   none. Counts one step, and compares when it is due.
//   echo                              any       Copies of them, to test the way. Needs no `init`.
//   rank, size, local_rank,           none      tensor<i32>, read when the call runs. The last is
//     local_size, process_set_included          1, 0, or -3 for an unknown set.
//
// Attributes (backend_config). Only `kind` is required. Whole numbers are i64, i32 or i1.
//   kind            string
//   name            string  The engine's full name, such as "allreduce.fc1", or WeightWatch.name.
//                           Without one, the call takes the engine's next unnamed operation.
//   process_set     0       An id. `size` and `process_set_included` use it too.
//   op              1       Horovod's number; 1 is Sum.
//   root            0
//   prescale        1.0     f64
//   postscale       1.0     f64
//   sends_weights   0
//   equal_shapes    1       With 0, row counts may differ; the results' shapes must still be right.
//   tells_device    0       With 1, it is an error if only some ranks have the tensors on a GPU.
//   splits          none    array<i64>, for alltoall
//   origin          string  "file:line", under `--check`
//   labels          string  Each operand's name, followed by a zero byte. compare_weights needs it.
//
// A failure keeps its message. Its code is INVALID_ARGUMENT, FAILED_PRECONDITION, ABORTED,
// UNIMPLEMENTED or UNKNOWN, in the order of `Failure`.
#pragma once

#include "bridges/xla_ffi.h"

#pragma GCC visibility push(default)
extern "C" {

// The handlers for XLA's platforms "Host", "CUDA" and "ROCM". JAX registers them itself.
roundel::ffi::Error* roundel_xla_on_cpu(roundel::ffi::CallFrame* frame);
roundel::ffi::Error* roundel_xla_on_cuda(roundel::ffi::CallFrame* frame);
roundel::ffi::Error* roundel_xla_on_rocm(roundel::ffi::CallFrame* frame);

// From now on, what suits NCCL goes to core/transports/nccl.py, with the stream as its token.
void roundel_xla_use_nccl(bool is_on);

// For TensorFlow, `api` is what the function _ZN3xla3ffi12GetXlaFfiApiEv of libtensorflow_cc.so.2
// returns; it takes no arguments. Returns null, or a message that lasts until this thread's next
// call.
const char* roundel_xla_register(const roundel::ffi::Api* api, const char* target,
                                 const char* platform,
                                 roundel::ffi::Error* (*handler)(roundel::ffi::CallFrame*));
}
#pragma GCC visibility pop
