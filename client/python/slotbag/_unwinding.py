"""Whether a generator or an iterator is being dropped because of an exception.

Python closes a generator in the same way after a `break` and after an exception in the loop that
uses it, and hides the exception meanwhile. So the answer comes from what the callers are doing.
"""

import gc
import opcode
import sys
from types import FrameType, TracebackType

GENERATOR = 0x20  # of co_flags
# The ends of a loop, and where a generator is while it is closed.
QUIET_STEPS = ("POP_TOP", "POP_ITER", "END_FOR", "YIELD_VALUE", "RESUME", "WITH_EXCEPT_START")


def is_unwinding() -> bool:
    own = sys._getframe()
    plain_count = sys.getrefcount(own)
    del own
    frame = sys._getframe().f_back
    while frame:
        # Only a frame with a further reference can be in a traceback, and the search is slow.
        may_be_raising = sys.getrefcount(frame) > plain_count
        if _ends_handler(frame) or _cleans_up(frame) or (may_be_raising and _is_raising(frame)):
            return True
        frame = frame.f_back if frame.f_code.co_flags & GENERATOR else None
    return False


def _step(frame: FrameType, before: int = 0) -> str:
    return opcode.opname[frame.f_code.co_code[max(frame.f_lasti - 2 * before, 0)]]


def _ends_handler(frame: FrameType) -> bool:
    """Then a traceback is freed, and with it the variables of the frames that failed."""
    clears_name = _step(frame).startswith("STORE_") and _step(frame, 2) == "POP_EXCEPT"
    return clears_name or _step(frame) == "POP_EXCEPT"


def _cleans_up(frame: FrameType) -> bool:
    """Whether it calls close() from a `finally`, or for a `with` that an exception leaves."""
    error = sys.exception()
    while isinstance(error, GeneratorExit):
        error = error.__context__
    if not error or not error.__traceback__ or "CALL" not in _step(frame):
        return False
    handler = error.__traceback__.tb_frame
    return handler is frame or _step(handler) == "WITH_EXCEPT_START"


def _is_raising(frame: FrameType) -> bool:
    if _step(frame) in QUIET_STEPS:
        return False
    return _step(frame) in ("RERAISE", "RAISE_VARARGS") or any(
        isinstance(trace, TracebackType) and trace.tb_lasti == frame.f_lasti
        for trace in gc.get_referrers(frame)
    )
