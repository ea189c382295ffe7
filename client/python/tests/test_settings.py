import enum
import warnings
from pathlib import Path

import numpy
import pytest

import slotbag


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
