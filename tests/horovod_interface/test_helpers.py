"""The helpers of Horovod's that other code imports."""

import os
import threading

import pytest

from horovod.common import util
from horovod.runner.util.threads import in_thread


def test_env_restores_variables_after_an_error(monkeypatch):
    monkeypatch.setenv("CHANGED", "before")
    monkeypatch.setenv("KEPT", "kept")
    monkeypatch.delenv("ADDED", raising=False)

    def values():
        return [os.environ.get(name) for name in ("CHANGED", "KEPT", "ADDED")]

    with pytest.raises(KeyError), util.env(CHANGED="during", KEPT=None, ADDED="new"):
        assert values() == ["during", "kept", "new"]
        raise KeyError
    assert values() == ["before", "kept", None]


def test_cache_calls_once_per_set_of_arguments():
    calls = []
    cached = util._cache(lambda *args, **kwargs: calls.append((args, kwargs)))
    for _ in range(2):
        cached(1)
        cached(a=1)
    assert calls == [((1,), {}), ((), {"a": 1})]


def test_only_frameworks_with_a_binding_are_available():
    names = ["tensorflow", "torch", "mxnet", "os"]
    assert [util.extension_available(name) for name in names] == [True, True, False, False]
    assert not util.gpu_available("torch")


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("2.9.0", True),
        ("2.9", True),
        ("2.10.0", True),
        ("2.9.0+cpu", True),
        ("2.9.0.post100", True),
        ("2.9.1rc1", True),
        ("2.9.0rc1", False),
        ("2.9.0-dev20220101", False),
        ("2.9.0a0+git1234", False),
        ("2.8.11", False),
    ],
)
def test_versions_compare_by_number(version, expected):
    assert util.is_version_greater_equal_than(version, "2.9.0") is expected


@pytest.mark.parametrize("version", [2, None, "", "latest"])
def test_a_bad_version_is_named(version):
    with pytest.raises(ValueError, match=repr(version)):
        util.is_version_greater_equal_than(version, "2.9.0")


def test_in_thread_starts_a_named_daemon():
    seen = []
    thread = in_thread(lambda x: seen.append((x, threading.current_thread())), (1,), name="named")
    thread.join()
    assert (seen, thread.name, thread.daemon) == ([(1, thread)], "named", True)
    with pytest.raises(ValueError, match="tuple"):
        in_thread(print, "text")


@pytest.mark.parametrize("silent", [False, True])
def test_in_thread_reports_an_error_unless_silent(monkeypatch, silent):
    reported = []
    monkeypatch.setattr(threading, "excepthook", lambda raised: reported.append(raised.exc_type))
    in_thread(int, ("x",), silent=silent).join()
    assert reported == ([] if silent else [ValueError])
