"""Whether a generator or an iterator is being dropped because of an exception.

Python closes a generator in the same way after a `break` and after an exception in the loop that
uses it, and hides the exception meanwhile. So the answer comes from what the callers are doing.
"""

import gc
import opcode
import sys
from types import CodeType, FrameType, TracebackType

GENERATOR, COROUTINE, ASYNC_GENERATOR = 0x20, 0x80, 0x200  # of co_flags
AFTER_AWAIT = 3  # RESUME's argument, in its two low bits
LOOP_ENDS = ("POP_TOP", "POP_ITER", "END_FOR")
QUIET_STEPS = (*LOOP_ENDS, "WITH_EXCEPT_START")  # where a generator's block is as it is closed


def is_unwinding(skipped: int = 0) -> bool:
    """`skipped` is how many of the callers are slotbag's own."""
    own = sys._getframe()
    plain_count = sys.getrefcount(own)
    del own
    frame = sys._getframe(skipped).f_back
    while frame:
        # Only a frame with a further reference can be in a traceback, and the search is slow.
        may_be_raising = sys.getrefcount(frame) > plain_count
        if _ends_handler(frame) or _cleans_up(frame) or (may_be_raising and _is_raising(frame)):
            return True
        frame = frame.f_back if frame.f_code.co_flags & GENERATOR else None
    return False


def step_of(frame: FrameType, before: int = 0) -> str:
    return opcode.opname[frame.f_code.co_code[max(frame.f_lasti - 2 * before, 0)]]


def _ends_handler(frame: FrameType) -> bool:
    """Then a traceback is freed, and with it the variables of the frames that failed."""
    clears_name = step_of(frame).startswith("STORE_") and step_of(frame, 2) == "POP_EXCEPT"
    return clears_name or step_of(frame) == "POP_EXCEPT"


def _cleans_up(frame: FrameType) -> bool:
    """Whether it calls close() from a `finally`, or for a `with` that an exception leaves."""
    error = sys.exception()
    while isinstance(error, GeneratorExit):
        error = error.__context__
    if not error or not error.__traceback__ or "CALL" not in step_of(frame):
        return False
    handler = error.__traceback__.tb_frame
    return handler is frame or step_of(handler) == "WITH_EXCEPT_START"


def _is_raising(frame: FrameType) -> bool:
    if step_of(frame) == "CLEANUP_THROW" and not frame.f_code.co_flags & GENERATOR:
        return True
    return not _is_quiet(frame.f_code, frame.f_lasti) and (
        step_of(frame) in ("RERAISE", "RAISE_VARARGS") or frame.f_lasti in raised_at(frame)
    )


def raised_at(frame: FrameType) -> list[int]:
    """Where exceptions that still exist went through the frame, unless to close it at a yield."""
    traces = (each for each in gc.get_referrers(frame) if isinstance(each, TracebackType))
    return [trace.tb_lasti for trace in traces if not _is_quiet(frame.f_code, trace.tb_lasti)]


def _is_quiet(code: CodeType, at: int) -> bool:
    """An exception that is thrown in at an `await` cuts work short, unlike one at a `yield`."""
    step = opcode.opname[code.co_code[max(at, 0)]]
    if step not in ("YIELD_VALUE", "RESUME"):
        return step in QUIET_STEPS
    resume = at + 2 if step == "YIELD_VALUE" else at
    return code.co_code[resume + 1] & 3 != AFTER_AWAIT
