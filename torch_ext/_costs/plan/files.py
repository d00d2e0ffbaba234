"""A plan never changes or removes what a file held before it.

What would do so goes to a copy in the plan's scratch folder instead, which all ranks then see in the file's
place. New files are really made, and appending really appends.
"""

import builtins
import contextlib
import errno
import hashlib
import os
import pathlib
import posix
import shutil
import stat
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

from torch_ext._costs.plan import patching

_scratch = ""
_open_files: "weakref.WeakSet[IO]" = weakref.WeakSet()
left_alone: dict[str, None] = {}
"""The files that this rank would have written or removed."""


def _absolute(path: Any, dir_fd: int | None = None) -> str:
    folder = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
    return os.path.abspath(os.path.join(folder, os.fsdecode(path)))


def _in_scratch(path: str, kind: str = "copy") -> str:
    return os.path.join(_scratch, f"{kind}-{hashlib.sha256(os.fsencode(path)).hexdigest()}")


def _status(path: str, *, follow: bool = False) -> os.stat_result | None:
    try:
        return posix.stat(path, follow_symlinks=follow)
    except (OSError, ValueError):
        return None


def _mark_of(status: os.stat_result) -> str:
    """Says that the plan made a file. It goes by the inode, which stays when a folder is renamed."""
    return os.path.join(_scratch, f"made-{status.st_dev}-{status.st_ino}")


def _touch(path: str) -> None:
    posix.close(posix.open(path, os.O_CREAT | os.O_WRONLY))


def _is_old(path: str, *, follow: bool = False) -> bool:
    status = _status(path, follow=follow)
    if status is None or path.startswith(_scratch + os.sep) or _status(_mark_of(status)):
        return False
    mode = status.st_mode
    return stat.S_ISDIR(mode) or stat.S_ISLNK(mode) or (stat.S_ISREG(mode) and status.st_size > 0)


def as_the_plan_sees(path: Any, dir_fd: int | None = None) -> Any:
    if not isinstance(path, str | bytes | os.PathLike):
        return path
    return copy if _status(copy := _in_scratch(_absolute(path, dir_fd))) else path


def diverted(path: Any, dir_fd: int | None = None) -> str:
    """Where to write, so as to leave `path` as it is."""
    absolute = _absolute(path, dir_fd)
    if absolute.startswith(_scratch + os.sep):
        return absolute
    if not _status(os.path.dirname(absolute), follow=True):
        raise FileNotFoundError(errno.ENOENT, "Its folder does not exist", os.fspath(path))
    left_alone[absolute] = None
    if os.path.islink(copy := _in_scratch(absolute)):
        posix.unlink(copy)
    return copy


def divert_open_file(descriptor: int) -> None:
    """What is written there from now on. The file goes if the plan has only just made it."""
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        if not path.startswith(_scratch + os.sep):
            copy = posix.open(diverted(path), os.O_CREAT | os.O_RDWR | os.O_TRUNC)
            os.dup2(copy, descriptor)
            posix.close(copy)
            if status.st_size == 0 and _status(_mark_of(status)):
                _unlink(path)


@contextlib.contextmanager
def _opening(path: Any, dir_fd: int | None, *, rewrites: bool, keeps: bool, writes: bool) -> Iterator[Any]:
    if not writes or isinstance(path, int):
        yield as_the_plan_sees(path, dir_fd)
        return
    absolute = _absolute(path, dir_fd)
    seen = as_the_plan_sees(absolute)
    if rewrites and (_is_old(absolute, follow=True) if seen == absolute else os.path.islink(seen)):
        source, seen = os.path.realpath(seen), diverted(absolute)
        if keeps:
            shutil.copyfile(source, seen)
    is_new = _status(seen) is None
    yield path if seen == absolute else seen
    if is_new and (status := _status(seen)):
        _touch(_mark_of(status))


def _open(original: Callable, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    rewrites = "w" in mode or ("r" in mode and "+" in mode)
    writes = bool(set(mode) & set("wax+")) and not kwargs.get("opener")  # An opener calls os.open.
    with _opening(file, None, rewrites=rewrites, keeps="w" not in mode, writes=writes) as path:
        opened = original(path, mode, *args, **kwargs)
    if opened.writable():
        _open_files.add(opened)
    return opened


def _os_open(
    original: Callable, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
) -> int:
    writes = bool(flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC)) and not flags & os.O_DIRECTORY
    rewrites = bool(flags & os.O_TRUNC) or not flags & (os.O_APPEND | os.O_EXCL)
    with _opening(path, dir_fd, rewrites=rewrites, keeps=not flags & os.O_TRUNC, writes=writes) as seen:
        return original(seen, flags | (os.O_CREAT if seen is not path else 0), mode, dir_fd=dir_fd)


def _truncate(original: Callable, path: Any, length: int) -> None:
    with _opening(path, None, rewrites=True, keeps=True, writes=True) as seen:
        original(seen, length)


def _about(original: Callable, path: Any, *args: Any, **kwargs: Any) -> Any:
    return original(as_the_plan_sees(path, kwargs.get("dir_fd")), *args, **kwargs)


def _unmark(status: Any) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another program's file may get the inode.
        posix.unlink(_mark_of(status))


def _unlink(path: str) -> None:
    status = _status(path)
    (posix.rmdir if status and stat.S_ISDIR(status.st_mode) else posix.unlink)(path)
    _unmark(status)


def _remove(original: Callable, path: Any, *, dir_fd: int | None = None) -> None:
    absolute = _absolute(path, dir_fd)
    if has_copy := _status(_in_scratch(absolute)):
        _unlink(_in_scratch(absolute))
    if _is_old(absolute):
        left_alone[absolute] = None
        _touch(_in_scratch(absolute, "removed"))
    elif _status(absolute) or not has_copy:
        status = _status(absolute)
        original(path, dir_fd=dir_fd)
        _unmark(status)


def _create(path_at: int) -> Callable[..., None]:
    """A folder or a link. One that the plan has pretended to remove is in the way of none."""

    def create(original: Callable, *args: Any, **kwargs: Any) -> None:
        path = args[path_at] if len(args) > path_at else kwargs.get("path", kwargs.get("dst"))
        absolute = _absolute(path, kwargs.get("dir_fd"))
        if not (_status(absolute) and _status(_in_scratch(absolute, "removed"))):
            original(*args, **kwargs)
            _touch(_mark_of(posix.lstat(absolute)))

    return create


def _rename(
    original: Callable, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
) -> None:
    source, target = _absolute(src, src_dir_fd), _absolute(dst, dst_dir_fd)
    if _status(copy := _in_scratch(source)):
        posix.replace(copy, diverted(target))
    elif _is_old(source):
        left_alone[source] = None
        _touch(_in_scratch(source, "removed"))
        posix.symlink(source, diverted(target))
    elif not _is_old(target) and not _status(_in_scratch(target)):
        original(source, target)
    elif os.path.isdir(source):
        left_alone[target] = None
        shutil.rmtree(source)
    else:
        shutil.copyfile(source, diverted(target), follow_symlinks=False)
        _unlink(source)


def note_checkpoint_in(folder: str) -> None:
    with contextlib.suppress(FileExistsError):
        posix.symlink(folder, _in_scratch(folder, "checkpoint"))


def remove_partial_checkpoints() -> None:
    """The folders that the plan has made for them. A launch might resume from one that has no weights."""
    links = (each.path for each in os.scandir(_scratch) if each.name.startswith("checkpoint-"))
    for folder in sorted(map(os.readlink, links), reverse=True):
        if _status(folder) and not _is_old(folder):
            for path in (*(each.path for each in os.scandir(folder)), folder):
                if (status := _status(path)) and _status(_mark_of(status)):
                    with contextlib.suppress(OSError):  # A folder that holds other things stays.
                        _unlink(path)


def flush() -> None:
    """A rank ends without closing its files."""
    for file in list(_open_files):
        with contextlib.suppress(OSError, ValueError):
            file.flush()


def install(scratch: str) -> None:
    global _scratch
    _scratch = os.path.realpath(scratch)
    hooks: dict[str, Callable[..., Any]] = {
        "open": _os_open,
        "truncate": _truncate,
        **dict.fromkeys(("stat", "chmod", "utime"), _about),
        **dict.fromkeys(("remove", "unlink", "rmdir"), _remove),
        **dict.fromkeys(("rename", "replace"), _rename),
        "mkdir": _create(0),
        "symlink": _create(1),
    }
    patching.wrap({(builtins, "open"): _open, **{(os, name): hook for name, hook in hooks.items()}})
    for name in hooks:  # Python 3.10's pathlib keeps its own references.
        replacement = builtins.open if name == "open" else getattr(os, name)
        patching.replace(getattr(pathlib, "_NormalAccessor", None), name, staticmethod(replacement))
