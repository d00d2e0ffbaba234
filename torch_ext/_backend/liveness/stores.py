"""The store as the arbiter of a shrink, during which any rank may die or stop, also the store's own."""

import hashlib
import os
import secrets
import time
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from torch_ext._backend.waiting import in_daemon_thread, pause_after

T = TypeVar("T")


class StoreLost(Exception):
    """The store has failed, or does not answer."""


class Registers:
    """Keys that are written once."""

    def __init__(self, store: dist.Store, token: str, seconds: float) -> None:
        self.store = dist.PrefixStore(f"myext/{token}", store)
        self._seconds = seconds

    def write_once(self, key: str, value: str) -> str:
        """Returns the value that came first."""
        return self._ask(lambda: self.store.compare_set(key, "", value)).decode()

    def are_written(self, keys: list[str]) -> bool:
        return self._ask(lambda: self.store.check(keys))

    def read(self, keys: list[str]) -> list[str]:
        return [value.decode() for value in self._ask(lambda: self.store.multi_get(keys))]

    def _ask(self, request: Callable[[], T]) -> T:
        """A TCPStore waits for ever for a server that is stopped, and ignores Ctrl-C meanwhile."""
        reply, _ = in_daemon_thread("myext-store", request)
        # A process that was stopped finds its time used up, and the reply not yet read.
        if not any(futures.wait([reply], seconds).done for seconds in (self._seconds, 1)):
            raise StoreLost(f"it did not answer within the timeout of {self._seconds:g} s")
        if error := reply.exception():
            raise StoreLost(str(error).partition("\n")[0]) from error
        return reply.result()


def file_of(store: dist.Store) -> str:
    """The file behind a FileStore, or "". Ask at the set-up: after a chdir, its path may lead astray."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, FolderStore):
        return store.file
    return os.path.realpath(store.path) if isinstance(store, dist.FileStore) else ""  # type: ignore[attr-defined]


def lasting_store(root: dist.Store, file: str) -> dist.Store:
    """A store that no rank's death can spoil. `file` is what `file_of` gave for `root`."""
    return _folder_beside(file) if file else root


@cache  # torch does not keep the Python half of a store alive.
def _folder_beside(file: str) -> "FolderStore":
    return FolderStore(file)


class FolderStore(dist.Store):
    """A file for each key, which appears whole or not at all.

    They lie beside a FileStore, which takes a lock and appends a record in four writes. A rank that is
    killed between them leaves a file on which all others hang, and one that is stopped keeps the lock.
    """

    def __init__(self, file: str) -> None:
        super().__init__()
        self.file, self._folder = file, Path(f"{file}.myext")

    def set(self, key: str, value: str | bytes) -> None:
        self._draft(value).replace(self._file(key))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        if expected_value:
            raise NotImplementedError("myext: this store can only compare with an absent key")
        draft = self._draft(desired_value)
        try:
            os.link(draft, self._file(key))
        except FileExistsError:
            pass
        finally:
            draft.unlink()
        return self.get(key)

    def check(self, keys: list[str]) -> bool:
        self._folder.mkdir(exist_ok=True)
        os.close(os.open(self._folder, os.O_RDONLY))  # NFS then forgets which files were missing.
        return all(self._file(key).exists() for key in keys)

    def wait(self, keys: list[str], timeout: timedelta = timedelta(minutes=5)) -> None:
        start, seconds = time.monotonic(), timeout.total_seconds()
        while not self.check(keys):
            if (waited := time.monotonic() - start) > seconds:
                raise dist.DistStoreError(f"myext: {keys} did not appear in {self._folder} in {seconds:g} s")
            time.sleep(pause_after(waited))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._file(key).read_bytes()

    def _file(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()

    def _draft(self, value: str | bytes) -> Path:
        self._folder.mkdir(exist_ok=True)
        draft = self._folder / f"draft-{secrets.token_hex(16)}"
        draft.write_bytes(value.encode() if isinstance(value, str) else value)
        return draft
