from pathlib import Path

import pytest
import real_gpu


@pytest.mark.gpu
@pytest.mark.newest
@real_gpu.each_way
def test_operations_in_compiled_programs(way):
    source = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import jax, jax.numpy as jnp, numpy as np
        from jax_cases import RANK, SIZE, all_close, close, everything, inputs, rd, results

        rd.use_device()
        if jax.default_backend() != "gpu":
            sys.exit({real_gpu.NONE_SEEN})
        assert len(jax.local_devices()) == 1
        for run in (everything, jax.jit(everything)):
            all_close(run(inputs()), results())

        # The product is still running when the handler starts, and is never transposed in memory.
        rows = np.arange(4096, dtype=np.float32)[:, None] % 8 + np.zeros(2048, np.float32)
        step = jax.jit(lambda x: rd.allreduce((x @ jnp.ones((2048, 512))).T) + 1)
        for _ in range(3):
            close(step(rows + RANK), 2048 * (rows[:, :512].T + (SIZE - 1) / 2) + 1)

        if RANK == 0:
            close(jax.jit(rd.allreduce)(jnp.ones(5)), np.full(5, 1 / SIZE))
        rd.join()
        """
    real_gpu.run(source, way)
