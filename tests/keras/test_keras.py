import re
from pathlib import Path

import jobs
import pytest

HERE = Path(__file__).parent
COMMON = ("checks_optimizer.py", "checks_callbacks.py", "checks_training.py")
KERAS2 = (*COMMON, "checks_tensorflow.py", "checks_keras2.py")


def keras3_checks(backend, *files, size):
    """`make test` runs each back end at one size, and `make test-all` also at the other."""
    checks = jobs.checks(
        __file__,
        *COMMON,
        "checks_keras3.py",
        *files,
        sizes=[size],
        slow_sizes=[5 - size],
        env={"KERAS_BACKEND": backend},
    )
    return pytest.mark.newest(checks)


test_on_tensorflow = keras3_checks(
    "tensorflow", "checks_tensorflow.py", "checks_xla.py", "checks_two_kerases.py", size=2
)
test_on_torch = keras3_checks("torch", size=3)
test_on_jax = keras3_checks("jax", "checks_jax.py", size=2)
test_on_tf_keras = pytest.mark.newest(
    jobs.checks(
        __file__, *KERAS2, "checks_xla.py", slow_sizes=[3], env={"TF_USE_LEGACY_KERAS": "1"}
    )
)
test_on_keras_2_15 = pytest.mark.oldest(
    jobs.checks(__file__, *KERAS2, "checks_oldest.py", sizes=[2, 3])
)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("jax", marks=pytest.mark.newest),
        pytest.param("tensorflow", marks=pytest.mark.slow),
        pytest.param("torch", marks=[pytest.mark.newest, pytest.mark.slow]),
    ],
)
def test_check_makes_a_late_divergence_an_error(backend):
    job = jobs.run(2, HERE / "drift.py", flags=["--check"], env={"KERAS_BACKEND": backend})
    assert job.returncode != 0
    assert job.stdout.count("still agreed") == 2, job.stderr
    assert "finished" not in job.stdout
    assert re.search(r"diverged.*head/bias", job.stderr), job.stderr


@pytest.mark.slow
@pytest.mark.newest
def test_a_file_from_torch_compile_trains_on_in_plain_keras_on_other_back_ends(tmp_path):
    save = """
        import os
        from keras_support import *

        x, y = dataset(4)
        model = compiled(make_model(RANK), hvd.DistributedOptimizer("adam"), jit_compile=True)
        fit_shard(model, x, y, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        assert_trained_as(model, train_alone(make_model(), "adam", x, y))
        model.save(os.path.join(os.environ["FOLDER"], f"{RANK}.keras"))
    """
    resume = """
        import os
        import keras
        import numpy as np

        model = keras.models.load_model(os.path.join(os.environ["FOLDER"], "0.keras"))
        model.fit(np.ones((2, 3)), np.ones((2, 2)), verbose=0)
        assert int(model.optimizer.iterations.numpy()) == 5
    """
    env = {"FOLDER": str(tmp_path), "PYTHONPATH": str(HERE)}
    jobs.succeeded(jobs.script(2, save, env={**env, "KERAS_BACKEND": "torch"}, timeout=280))
    for backend in ("jax", "tensorflow"):
        jobs.succeeded(jobs.script(1, resume, env={**env, "KERAS_BACKEND": backend}))


def test_the_demo_learns_the_digits():
    job = jobs.succeeded(jobs.run(2, jobs.ROOT / "examples/keras_digits.py"))
    *epochs, speed, accuracy = job.stdout.splitlines()
    assert len(epochs) == 15
    assert re.search(r"\d+ examples per second on 2 ranks$", speed)
    assert float(re.search(r"test accuracy (\d\.\d\d)$", accuracy)[1]) >= 0.95
