"""The PyTorch binding, in real jobs."""

import re

import jobs
import pytest

TOPICS = ["ops", "errors", "gradients", "optimizer", "several_optimizers", "sparse", "state"]
TOPICS += ["shared_gradients", "plain"]

test_eager = jobs.checks(__file__, *(f"checks_{topic}.py" for topic in TOPICS), sizes=[2, 3])
test_newest = pytest.mark.newest(
    jobs.checks(
        __file__,
        "checks_scaler.py",
        "checks_compile.py",
        layouts={"2": {"size": 2, "marks": pytest.mark.heavy}},
        env={"TEST_BACKEND": "aot_eager"},
    )
)
test_inductor = pytest.mark.newest(
    jobs.checks(
        __file__,
        "checks_compile.py",
        sizes=[],
        slow_sizes=[3],
        timeout=900,
        env={"TEST_BACKEND": "inductor"},
    )
)
test_oldest = pytest.mark.oldest(jobs.checks(__file__, "checks_compile_old.py"))
test_graph_breaks = jobs.checks(__file__, "checks_graph_breaks.py", sizes=[], slow_sizes=[2])

TRAINING = """
    import torch
    import roundel.torch as hvd

    hvd.init()

    def train(name, broadcast_after_step=None, drift_in_step=None):
        torch.manual_seed(0 if drift_in_step else hvd.rank())
        model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 1, bias=False)})
        plain = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())
        for step in range(1, 41):
            optimizer.zero_grad()
            model[name](torch.randn(4, 2) + hvd.rank()).square().mean().backward()
            if step == drift_in_step:
                model[name].weight.data += hvd.rank()
            try:
                optimizer.step()
            except hvd.HorovodInternalError as error:
                print(f"step {step} failed:", str(error).replace("\\n", " "))
                return
            if step == broadcast_after_step:
                hvd.broadcast_parameters(model.state_dict(), 0)

    train("broadcast_late", broadcast_after_step=1)
"""


def test_divergence_gives_one_warning_and_a_late_step_succeeds():
    source = """
    train("never_broadcast")

    # The last step may come after the other rank has left.
    import os, time
    peer = hvd.allgather_object(os.getpid())[0]
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Sum)
    weight.backward()
    while hvd.rank() and os.path.exists(f"/proc/{peer}/cwd"):
        time.sleep(0.01)
    optimizer.step()
    assert weight.item() == -2
    """
    job = jobs.succeeded(jobs.script(2, TRAINING + source))
    assert job.stderr.count("never_broadcast.weight") == 1
    assert "broadcast_late" not in job.stderr
    assert "failed" not in job.stdout


def test_check_fails_on_divergence_and_reports_crossed_lines():
    source = """
    train("drifting", drift_in_step=23)

    # A graph's file name depends on how many graphs this process has made.
    for _ in range(1 + hvd.rank()):
        graph = torch.fx.symbolic_trace(lambda function, x: function.__call__(x))
    graph(hvd.allreduce, torch.ones(1))

    if hvd.rank():
        hvd.allreduce(torch.ones(1))
    else:
        hvd.allreduce(torch.ones(1))
    """
    job = jobs.succeeded(jobs.script(2, TRAINING + source, flags=["--check"]))
    assert len(re.findall(r"step 23 failed:.*drifting\.weight", job.stdout)) == 2
    assert job.stdout.count("failed") == 2
    assert job.stderr.count("different source lines") == 1
    assert len(set(re.findall(r"script\.py:\d+", job.stderr))) == 2


@pytest.mark.parametrize("size", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_the_example_learns(size):
    job = jobs.succeeded(jobs.run(size, jobs.ROOT / "examples" / "torch_digits.py"))
    assert float(re.search(r"test accuracy (\S+)", job.stdout)[1]) >= 0.95
