"""Asks the ranks' monitors, all at once, and does not wait long for one that is silent."""

import time
from collections.abc import Iterable
from typing import Any

from torch_ext._backend.segment import Seat
from torch_ext._cli.status import processes

Answers = dict[Seat, dict[str, Any]]


def ask(seats: Iterable[Seat], subjects: list[str], seconds: float) -> Answers:
    """The answers by subject, of those that have given one in time."""
    deadline = time.monotonic() + seconds
    versions = {seat: seat.mailbox.version() for seat in seats if _can_answer(seat)}
    for seat in versions:
        seat.mailbox.ask(subjects)
    answers: Answers = {seat: {} for seat in versions}
    while versions and time.monotonic() < deadline:
        time.sleep(0.01)
        for seat, before in list(versions.items()):
            if (version := seat.mailbox.version()) == before or (answer := seat.mailbox.answer()) is None:
                continue
            versions[seat] = version
            answers[seat] |= answer
            # The answer may have been to somebody else's question.
            if missing := [subject for subject in subjects if subject not in answers[seat]]:
                seat.mailbox.ask(missing)
            else:
                del versions[seat]
    return {
        seat: answer
        for seat, answer in answers.items()
        if all(answer.get(subject) is not None for subject in subjects)
    }


def _can_answer(seat: Seat) -> bool:
    return seat.pid is not None and processes.state_of(seat.pid) != "stopped"
