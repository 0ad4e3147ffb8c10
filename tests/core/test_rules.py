"""The rules that need no job: settings, groups and factors."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.core.gradients import Grouping, predivide_factors
from roundel.core.reduction import Average, Sum
from roundel.core.settings import SettingError, Settings

NAMES = ["CYCLE_TIME", "STALL_CHECK_DISABLE", "LOG_LEVEL", "START_TIMEOUT", "CHECK", "TIMELINE"]


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(NAMES), st.text() | st.floats().map(str) | st.integers().map(str))
def test_any_value_of_a_setting_is_read_or_refused_in_one_line(name, value):
    try:
        assert Settings.read({f"HOROVOD_{name}": value}).hold_s >= 0
    except SettingError as error:
        assert str(error).startswith(f"HOROVOD_{name} must be") and "\n" not in str(error)


def test_roundel_variables_win_and_blank_ones_are_unset():
    environ = {"HOROVOD_CYCLE_TIME": "1", "ROUNDEL_CYCLE_TIME": " 2.5 ", "ROUNDEL_LOG_LEVEL": ""}
    read = Settings.read({**environ, "HOROVOD_LOG_LEVEL": "debug"})
    assert (read.hold_s, read.log_level) == (0.0025, "DEBUG")


def test_a_stall_shutdown_before_the_warning_is_ignored():
    assert Settings.read({"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "59"}).stall_shutdown_s == 0
    assert Settings.read({"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "60"}).stall_shutdown_s == 60


def grouping(groups):
    return Grouping(groups, 0, lambda each: isinstance(each, str), key=str)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 40), st.integers(1, 50))
def test_a_number_of_groups_gives_near_equal_consecutive_ones(total, count):
    groups = grouping(count).split(range(total))
    assert [index for group in groups for index in group] == list(range(total))
    assert len(groups) == min(total, count)
    assert all(total // count <= len(group) <= total // count + 1 for group in groups)


def test_explicit_groups_leave_the_rest_alone():
    assert grouping([["d", "a"], ["absent"]]).split("abcd") == [[0, 3], [1], [2]]


@pytest.mark.parametrize("groups", [0, -1, "a", ["a"], [[1]], [["a"], ["a"]], 1.5])
def test_bad_groups_are_refused(groups):
    with pytest.raises(ValueError, match="groups"):
        grouping(groups)


def test_predivide_splits_only_an_average():
    assert predivide_factors(Average, 4) == (0.25, 4)
    for op, factor in [(Sum, 4), (Average, 0), (Average, float("nan"))]:
        with pytest.raises(ValueError, match="gradient_predivide_factor"):
            predivide_factors(op, factor)
