"""Offers the lab, chooses the tests that fit this environment, and allows skips only for a GPU."""

import importlib.metadata

import pytest

OLDEST_TENSORFLOW = "2.15."


def _unfit_marker():
    is_old = importlib.metadata.version("tensorflow").startswith(OLDEST_TENSORFLOW)
    return "newest" if is_old else "oldest"


@pytest.fixture(scope="session")
def lab():
    """A private cluster, which docs/development.md describes."""
    from lab import Lab

    with Lab() as cluster:
        yield cluster


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the markers.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker("cluster")
    unfit = _unfit_marker()
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(unfit)])
    items[:] = [item for item in items if not item.get_closest_marker(unfit)]


def _forbid_skip(report, node):
    if report.skipped and not node.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"Only a test marked `gpu` may be skipped: {report.longrepr}"
        # pytest doesn't count a failure that has this attribute.
        vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _forbid_skip((yield), item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _forbid_skip((yield), collector)
