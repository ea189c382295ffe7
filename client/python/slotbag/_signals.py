"""A signal handler may raise anything anywhere, and TimeoutError most of all."""

from types import TracebackType


def raise_if_foreign(error: BaseException) -> None:
    """For whoever is about to take an OSError for the pool's, and to retry or to translate it.

    The pool's errors begin in this package's frames, and a handler's in its own.
    """
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    module = trace.tb_frame.f_globals.get("__name__", "") if trace else ""
    if isinstance(error, OSError) and not module.startswith(f"{__package__}."):
        raise error


def is_from_handler(trace: TracebackType) -> bool:
    """Whether an exception came through a signal handler.

    A handler may have removed itself, or deleted its arguments, so either sign is enough.
    """
    import signal

    handlers = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    while called := trace.tb_next:
        if called.tb_frame.f_code in handlers:
            return True
        for value in called.tb_frame.f_locals.values():
            if any(it is trace.tb_frame for it in (value if type(value) is tuple else [value])):
                return True  # it was given the frame that it interrupted
        trace = called
    return False
