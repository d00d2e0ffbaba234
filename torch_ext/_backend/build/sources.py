"""The C++ sources, and how they are grouped into translation units. Needs no torch."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Unit:
    """One translation unit, which includes every .cpp file of its folders."""

    name: str
    folders: tuple[str, ...]
    flags: tuple[str, ...]


# The units compile side by side, the longest first. Parsing torch's headers takes 20 s, so few include them.
UNITS = (
    Unit("bindings", ("op", "c10d", "python"), ("-O2",)),
    Unit("runtime", ("transport", "runtime"), ("-O2",)),
    Unit("core", ("common", "os", "control", "kernels", "algorithms", "p2p"), ("-O3",)),
)


def digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]


def source_root() -> Path:
    """csrc/ lies inside the package in an installed copy, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


class Sources:
    """A snapshot of a source tree, so that an edit during a build cannot end up under the wrong digest."""

    def __init__(self, root: Path) -> None:
        paths = sorted(path for pattern in ("[!.]*.h", "[!.]*.cpp") for path in root.rglob(pattern))
        self._files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}

    def unity_source(self, unit: Unit) -> str:
        return "".join(f'#include "{name}"\n' for name in self._members(unit))

    def digest(self, unit: Unit) -> str:
        """Changes with anything that can change the unit's object code."""
        headers = [name for name in self._files if name.endswith(".h")]
        return digest([unit, *((name, self._files[name]) for name in headers + self._members(unit))])

    def write(self, root: Path) -> None:
        for name, content in self._files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)

    def _members(self, unit: Unit) -> list[str]:
        sources = [name for name in self._files if name.endswith(".cpp")]
        return [name for folder in unit.folders for name in sources if name.startswith(f"{folder}/")]
