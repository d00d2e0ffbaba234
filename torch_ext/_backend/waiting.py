"""Waits that notice Ctrl-C and dead ranks, where torch's own would not."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def pause_after(waited: float) -> float:
    """The seconds until the next poll: a short wait ends promptly, and a long one costs little."""
    return min(waited / 8 + 1e-4, 0.05)


def in_daemon_thread(name: str, work: Callable[[], T]) -> tuple[Future[T], threading.Thread]:
    """For a call that may never return. An executor's thread would hold up the interpreter's exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return outcome, thread
