import jobs
import pytest

pytestmark = pytest.mark.newest

NCCL = {
    "ROUNDEL_DEVICE_OPERATIONS": "nccl",
    "JAX_PLATFORMS": "cpu",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
}

test_on_one_host = jobs.checks(__file__, "checks_jax_nccl.py", sizes=[2], env=NCCL)
test_on_two_hosts = jobs.checks(
    __file__, "checks_jax_nccl.py", sizes=[], slow_sizes=[3], hosts=[2, 1], env=NCCL
)


def test_a_death_during_a_kernel_aborts_it_and_names_the_rank():
    source = """
        import signal
        import jax, pytest
        import stand_in_gpu as gpu
        import roundel.jax as rd

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        jax.ffi.register_ffi_target(gpu.TARGET, jax.ffi.pycapsule(gpu.handler))
        rd.init()
        with (
            gpu.in_use(),
            gpu.setting(nccl_crashes=rd.rank()),
            pytest.raises(jax.errors.JaxRuntimeError, match="rank 1"),
        ):
            jax.jit(rd.allreduce)(1.0).block_until_ready()
        rd.shutdown()
        print("communicators left:", gpu.variable("nccl_communicators").value)
        """
    job = jobs.script(2, source, env=NCCL)
    assert job.returncode != 0
    assert "communicators left: 0" in job.stdout, job.stderr
