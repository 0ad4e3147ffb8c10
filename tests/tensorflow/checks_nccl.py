"""TensorFlow's side of NCCL. tests/jax/checks_jax_nccl.py has what the two frameworks share."""

import stand_in_gpu as gpu

# isort: split
# `init` must find the stand-in's libraries loaded.
import checks_gpu
import checks_xla
from tf_support import Problem


@gpu.in_use()
def check_a_compiled_step_sends_its_gradients_through_nccl():
    calls = gpu.variable("nccl_calls")
    calls.value = 0
    with checks_gpu.visible("GPU"):
        checks_xla.check_a_training_step_matches_one_process()
    # One broadcast, and then an allreduce at each step, of three variables.
    assert calls.value == 3 * (1 + Problem.STEPS)
