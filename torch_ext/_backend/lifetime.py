"""Winds a process's groups down before Python finalises, when our threads could no longer take the GIL."""

import atexit
import functools
import multiprocessing
import multiprocessing.util
import os
import threading
import time

from torch_ext._backend.build import loader


class _AfterExitHandlers:
    """atexit drops its handlers once all have run, so `__del__` comes after any that still communicate."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._exiting = False

    def __call__(self) -> None:
        self._exiting = os.getpid() == self._pid

    def __del__(self) -> None:
        if not self._exiting:
            return
        native = loader.load()
        native.prepare_for_exit()
        native.shut_out_other_threads()
        if threading.active_count() > 1:
            native.prepare_for_exit()  # A daemon thread may have begun one more call.
            time.sleep(0.1)  # And needs the GIL to return from it.


@functools.cache
def wind_down_at_exit(pid: int) -> None:
    """Takes effect once for each process, which a forked child is too."""
    atexit.register(_AfterExitHandlers(pid))
    if multiprocessing.parent_process() is not None:  # Such a process may skip atexit.
        multiprocessing.util.Finalize(None, loader.load().prepare_for_exit, exitpriority=0)
