"""Pretend hosts are what tests ask for. Otherwise a test of several hosts would pass on one."""

import jobs
import pytest

SHOW = "import os; print(os.environ['ROUNDEL_PRETEND_HOST'])"


@pytest.mark.parametrize(
    ("hosts", "names"),
    [([2, 1], ["host0", "host0", "host1"]), (["a", "b c", "a"], ["a", "b c", "a"])],
)
def test_each_rank_gets_its_pretend_host(hosts, names):
    job = jobs.succeeded(jobs.run(3, "-c", SHOW, hosts=hosts))
    expected = [f"[{rank}]<stdout>:{name}" for rank, name in enumerate(names)]
    assert sorted(job.stdout.splitlines()) == expected
