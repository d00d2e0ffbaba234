"""Reads what faulthandler writes."""

import re
from collections.abc import Sequence

from torch_ext._cli.status.model import Frame

_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|U000[0-9a-f]{5})")


def parse_stacks(text: str) -> list[list[Frame]]:
    """The main thread's comes first."""
    stacks = [
        [
            Frame(_unescape(file), int(line) if line.isdigit() else None, _unescape(function))
            for file, line, function in _FRAME.findall(thread)
        ]
        for thread in reversed(text.split("\n\n"))
    ]
    return [stack for stack in stacks if stack]


def waits_for_threads(stack: Sequence[Frame]) -> bool:
    """Whether a thread has handed its work to others, and waits for their end."""
    return any(
        (frame.file.endswith("/threading.py") and frame.function in ("join", "_shutdown"))
        or frame.file.endswith("/concurrent/futures/_base.py")
        for frame in stack[:3]
    )


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), text)
