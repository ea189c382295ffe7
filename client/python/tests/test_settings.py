import enum
import typing
import warnings
from datetime import timedelta
from pathlib import Path

import numpy
import pytest

import slotbag
from slotbag import _settings, _slotbag


class Device(str, enum.Enum):
    FIRST = "cuda:0"


def values_of(pool):
    with pool.borrow_many(pool.status()["slots"], timeout=0) as leases:
        return sorted(lease.value for lease in leases)


@pytest.mark.parametrize(
    "given, expected",
    [
        ("0\n1\n", ["0", "1"]),
        (["0\n", "1\n"], ["0", "1"]),
        (numpy.arange(2), ["0", "1"]),
        ((str(n) for n in range(2)), ["0", "1"]),
        (["0 1"], ["0 1"]),
        (["[a]", '"b"', "c;d", "e\\"], ['"b"', "[a]", "c;d", "e\\"]),
        (["8-9", Device.FIRST, Path("/a b")], ["/a b", "8", "9", "cuda:0"]),
    ],
)
def test_each_item_of_a_list_is_taken_as_it_is(given, expected):
    assert values_of(slotbag.Pool("p", values=given)) == expected


@pytest.mark.parametrize(
    "error, settings",
    [
        (ValueError, {"values": ["0\n1"]}),
        (ValueError, {"values": ["a", ""]}),
        (ValueError, {"values": []}),
        (TypeError, {"values": [[0], [1]]}),
        (TypeError, {"values": [b"0", b"1"]}),
        (TypeError, {"values": [0, None]}),
        (TypeError, {"values": {"a": 2}}),
        (TypeError, {"values": True}),
        (TypeError, {"slots": 1, "validate": True}),
        (TypeError, {"slots": 1, "reset": ["echo", "a"]}),
        (TypeError, {"slots": 1, "create": lambda: "a"}),
        (TypeError, {"slots": timedelta(seconds=1)}),
        (TypeError, {"slots": 1, "patience": True}),
        (ValueError, {"slots": 1, "patience": -1}),
        (ValueError, {"slots": 1, "patience": float("nan")}),
        (ValueError, {"slots": 1, "patience": "5"}),
        (ValueError, {"slots": 1, "size": 1, "queues": "a,b", "max_depth": {"a:1,b": 2}}),
        (TypeError, {"slots": 1, "size": 1, "queues": "a", "max_depth": {"a": None}}),
    ],
)
def test_a_value_whose_text_would_mislead_is_refused(error, settings):
    with pytest.raises(error):
        slotbag.Pool("p", **settings)


@pytest.mark.parametrize("setting", [{"wipe": True}, {"queues": ["first"]}])
def test_a_difference_that_affects_safety_is_an_error(pool, setting):
    with pytest.raises(FileExistsError, match=next(iter(setting))):
        slotbag.Pool("one", slots=1, size=64, **setting)


def test_any_other_difference_is_a_warning_at_the_callers_line(pool):
    with pytest.warns(RuntimeWarning, match="slots=1, not 2; fair=eventual, not strict") as caught:
        slotbag.Pool("one", slots=2, size=64, fair="strict").close()
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        slotbag.Pool("one", slots=1, size=64).close()


def shown(**settings):
    return _slotbag.shown_settings(*_settings.pairs({"slots": 1, **settings}))


@pytest.mark.parametrize(
    "given, text",
    [
        (30, "30s"),
        (0, "0s"),
        (0.25, "0.25s"),
        (1e-12, "1ns"),
        (numpy.float32(2), "2s"),
        (timedelta(minutes=2, microseconds=1), "120.000001s"),
        ("5m", "5m"),
    ],
)
def test_a_time_is_seconds_or_a_timedelta_or_text(given, text):
    assert shown(leak_after=given)["leak_after"] == text


@pytest.mark.parametrize("given", [{"a": 2, "b": 1}, ["a:2", "b"], "a:2,b:1"])
def test_bounds_are_a_mapping_or_a_list_or_text(given):
    with slotbag.Pool("p", slots=4, size=1, queues="a,b", keep_latest="b:1,a:2", max_depth={}):
        slotbag.Pool("p", slots=4, size=1, queues="a,b", keep_latest=given).close()


def test_the_typed_settings_are_the_librarys():
    types = typing.get_type_hints(_settings.Settings)
    assert sorted(types) == sorted(_slotbag.setting_names())
    by_form = {"time": "Time", "switch": "Switch", "list": "Items", "bounds": "Bounds"}
    for key, hint in types.items():
        alias = next((name for name in by_form.values() if hint == getattr(_settings, name)), None)
        assert alias == by_form.get(_slotbag.form(key)), key
        if typing.get_origin(choices := typing.get_args(hint)[0]) is typing.Literal:
            with pytest.raises(ValueError, match=r" " + r"\|".join(typing.get_args(choices)) + "$"):
                shown(**{key: "?"})


def test_a_size_may_be_a_whole_float():
    with slotbag.Pool(slots=1, size=4 * 1.5).borrow() as lease:
        assert len(lease.data) == 6
    with pytest.raises(ValueError, match="not a size"):
        slotbag.Pool(slots=1, size=3 * 1.5)
