"""What the awaited forms of borrow and receive give."""

from collections.abc import Coroutine, Generator
from typing import TYPE_CHECKING, Any, TypeVar

from ._slotbag import Lease, Leases

Held = TypeVar("Held", Lease, Leases)


class Acquisition(Coroutine[Any, Any, Held]):
    """A coroutine that `async with` takes too. That block ends the leases as `with` does."""

    __slots__ = "_steps", "_held"

    def __init__(self, steps: Coroutine[Any, Any, Held]) -> None:
        self._steps: Coroutine[Any, Any, Held] = steps

    def __await__(self) -> Generator[Any, None, Held]:
        return self._steps.__await__()

    def send(self, value: Any) -> Any:
        return self._steps.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._steps.throw(*exception)

    def close(self) -> None:
        self._steps.close()

    def __getattr__(self, name: str) -> Any:
        """Tasks and debuggers read a coroutine's name, frame and state."""
        return getattr(object.__getattribute__(self, "_steps"), name)

    if not TYPE_CHECKING:  # so that a type checker still finds the mistake

        def __enter__(self, *exception: object) -> None:
            self.close()
            raise TypeError("use `async with`, or `with await`")

        __exit__ = __enter__

    async def __aenter__(self) -> Held:
        self._held: Held = await self._steps
        return self._held

    async def __aexit__(self, *exception: object) -> None:
        self._held.__exit__(*exception)
