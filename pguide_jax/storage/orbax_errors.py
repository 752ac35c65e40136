"""Making a failed Orbax call report its error once, as the exception that it raises."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

_DRAIN_TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def report_errors_once() -> Iterator[None]:
    """Within this block, keep an Orbax failure from also printing a traceback for each array.

    Orbax's warnings, and everything that other libraries log, are printed as usual.
    """
    logger = logging.getLogger("absl")

    def should_log(record: logging.LogRecord) -> bool:
        # Each thread of a save logs the exception that it then passes on to the caller.
        is_from_orbax = Path(record.pathname).is_relative_to(Path(ocp.__file__).parent)
        return not (is_from_orbax and record.exc_info and record.levelno == logging.ERROR)

    with contextlib.ExitStack() as stack:
        logger.addFilter(should_log)
        stack.callback(logger.removeFilter, should_log)
        # When one array fails, Orbax closes its event loop under the tasks of the others. It has
        # no public hook into that loop, and the private module's path differs between releases.
        module: Any = getattr(inspect.getmodule(ocp.Checkpointer), "asyncio_utils", None)
        if run_sync := getattr(module, "run_sync", None):
            module.run_sync = lambda coroutine: run_sync(_drain_on_error(coroutine))
            stack.callback(setattr, module, "run_sync", run_sync)
        yield


def _discard_callbacks_after_close(loop: Any) -> None:
    """Make `loop` discard callbacks once it is closed, since TensorStore can send them late."""
    schedule_callback = loop.call_soon_threadsafe

    def schedule_if_open(*args: Any, **kwargs: Any) -> asyncio.Handle | None:
        try:
            return schedule_callback(*args, **kwargs)
        except RuntimeError:
            if not loop.is_closed():
                raise
            return None

    loop.call_soon_threadsafe = schedule_if_open


async def _drain_on_error[T](operation: Awaitable[T]) -> T:
    """Await `operation`. If it fails, wait for the tasks that it started before re-raising."""
    _discard_callbacks_after_close(asyncio.get_running_loop())
    earlier_tasks = asyncio.all_tasks()
    try:
        return await operation
    except Exception:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT_SECONDS):
                while pending := asyncio.all_tasks() - earlier_tasks:
                    await asyncio.gather(*pending, return_exceptions=True)
        # Tasks that have just failed still have callbacks queued, which retrieve their exceptions.
        await asyncio.sleep(0)
        raise
