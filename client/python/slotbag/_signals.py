"""A signal handler may raise anything anywhere, and TimeoutError most of all."""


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
