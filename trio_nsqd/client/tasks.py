"""The tasks behind a producer or a consumer."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio


@asynccontextmanager
async def in_background(function: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Run `function` until the block ends, and no less: a cancelled block still needs it to say goodbye.

    What the block raises comes out as itself, and not in an exception group.
    """
    shield = anyio.CancelScope(shield=True)
    raised: BaseException | None = None

    async def run() -> None:
        with shield:
            await function()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        try:
            yield
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            raised = error
        finally:
            shield.cancel()
    if raised is not None:
        raise raised


class Doorbell:
    """Wakes one task, however often it has been rung since that task last waited."""

    def __init__(self) -> None:
        self._rung = anyio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self) -> None:
        await self._rung.wait()
        self._rung = anyio.Event()
