"""Waiting in an event loop.

Slots are claimed only by the awaiting task itself, with no `await` between the claim and its
return. So wherever a cancellation lands, there is nothing to give back.
"""

import contextlib
from collections.abc import Callable

from ._slotbag import Lease, Request


async def _finish(request: Request, timeout: float | None) -> list[Lease]:
    import asyncio  # loaded already if this runs, and slow to load for those who never await

    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(request.fileno(), readable.set)
    try:
        async with asyncio.timeout(timeout):
            while not (leases := request.finish()):
                readable.clear()
                await readable.wait()
        return leases
    finally:
        loop.remove_reader(request.fileno())


async def acquire(
    take: Callable[[float], list[Lease]], join_line: Callable[[], Request], timeout: float | None
) -> list[Lease]:
    """`take` is the blocking form of the same call, and is never asked to wait."""
    if timeout is not None and not timeout > 0:
        return take(timeout)
    with contextlib.suppress(TimeoutError):
        return take(0)
    with contextlib.closing(join_line()) as request, contextlib.suppress(TimeoutError):
        return await _finish(request, timeout)
    return take(0)  # a last chance, or the library's account of why not
