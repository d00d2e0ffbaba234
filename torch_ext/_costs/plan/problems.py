"""Why a play stopped. Ranks that only wait for one that is stuck are not a problem of their own."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

from torch_ext._costs.plan.events import Group, Posted
from torch_ext._costs.plan.play import Play
from torch_ext._costs.plan.signatures import agree, count_for, misfit
from torch_ext._text import grouped, spell_briefly

_MOST_ROWS = 10


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Something that would hang or fail the job.

    Attributes:
        kind: "mismatch" for calls that disagree, "missing" for a call or message that has no partner, or
            "deadlock" for ranks that wait for each other.
        ranks: all those involved.
        message: what each does, and at which ``file:line``.
    """

    kind: str
    ranks: tuple[int, ...]
    message: str


def problems_of(play: Play, finished: Set[int]) -> list[Problem]:
    """`finished` are the ranks whose logs are whole."""
    problems, explained = [], set()
    for groups in _name_clashes(play):
        calls = [call for group in groups for call in group.meetings[0].calls.values()]
        explained.update(groups)
        headline = "ranks make different groups at once, but every rank must make every group, in one order"
        problems.append(_problem("mismatch", headline, calls))

    channels = grouped((_channel(call), call) for call in play.open if call.group not in explained)
    unexplained = set()
    for calls in channels.values():
        diagnose = _of_messages if calls[0].is_message else _of_collective
        if problem := diagnose(play, calls, finished):
            problems.append(problem)
        else:
            unexplained.update(calls)
    return [*problems, *_deadlocks(play, unexplained)]


def _name_clashes(play: Play) -> Iterator[list[Group]]:
    """torch numbers groups as it makes them, and their members find each other by that number."""
    named = grouped((group.name, group) for group in play.matcher.groups.values())
    return (groups for groups in named.values() if len(groups) > 1)


def _channel(call: Posted) -> object:
    return (call.group, frozenset((call.rank, call.peer))) if call.is_message else call.group


def _of_collective(play: Play, calls: list[Posted], finished: Set[int]) -> Problem | None:
    """Only the group's first open call matters: later ones are out of step because of it."""
    group, meeting = calls[0].group, calls[0].meeting
    assert meeting is not None
    arrived = play.arrived[meeting]
    if not agree(arrived):
        notes = list(_uneven_lines(play, group, finished))
        if len({call.signature.common for call in arrived}) == 1 and (pair := misfit(arrived)):
            giver, taker = pair
            given, taken = count_for(giver.signature.gives, taker), count_for(taker.signature.takes, giver)
            notes.insert(
                0, f"rank {giver.rank} gives rank {taker.rank} {given} elements, which takes {taken}"
            )
        return _problem("mismatch", f"the ranks of {group} disagree on a call", arrived, notes=notes)
    if absent := [rank for rank in play.present(group) if rank in finished and rank not in meeting.calls]:
        headline = f"a call on {group} is never made by {spell_briefly(absent)}"
        made = [call for call in meeting.calls.values() if call.rank in play.logs]
        return _problem("missing", headline, made, absent, _uneven_lines(play, group, finished))
    return None


def _uneven_lines(play: Play, group: Group, finished: Set[int]) -> Iterator[str]:
    """A call that some ranks skip may pair with their next one, and show only much later."""
    ranks = [rank for rank in play.present(group) if rank in finished]
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    for meeting in group.meetings:
        for rank, call in meeting.calls.items():
            counts[call.line][rank] += 1
    if len({sum(count[rank] for count in counts.values()) for rank in ranks}) == 1:
        return
    for line, count in counts.items():
        by_count = grouped((count[rank], rank) for rank in ranks)
        if len(by_count) > 1:
            yield f"calls at {line}: " + "; ".join(
                f"{n} by {spell_briefly(each)}" for n, each in by_count.items()
            )


def _of_messages(play: Play, calls: list[Posted], finished: Set[int]) -> Problem | None:
    """`calls` are between two ranks, or are one rank's from any source."""
    group = calls[0].group
    for call in calls:
        if call.partner and call.partner in play.open:
            return _problem("mismatch", f"a recv on {group} does not fit its message", [call, call.partner])
    lonely: dict[int, Posted] = {}
    for call in calls:
        if call.partner is None and finished >= set(_peers(play, call)) and not _may_pair(play, call):
            lonely.setdefault(call.rank, call)
    if not lonely:
        return None
    peers = [rank for call in lonely.values() for rank in _peers(play, call)]
    return _problem("missing", f"a message on {group} has no partner", list(lonely.values()), peers)


def _may_pair(play: Play, call: Posted) -> bool:
    """With or behind a recv from any source that the play has not got to."""
    mailbox = play.matcher.mailbox(call)
    return bool(mailbox.held) and any(mailbox.sends.values())


def _peers(play: Play, call: Posted) -> list[int]:
    if call.peer is not None:
        return [call.peer]
    return [rank for rank in play.present(call.group) if rank != call.rank]


def _deadlocks(play: Play, unexplained: Set[Posted]) -> Iterator[Problem]:
    blocked = [call for rank in play.logs if (call := play.blocked_in(rank)) and call in unexplained]
    if not blocked:
        return
    import networkx  # One of torch's own dependencies.

    waits_for = networkx.DiGraph()
    for call in blocked:
        node = call.meeting or call
        if node not in waits_for:
            if call.meeting:
                late = set(play.present(call.group)) - {each.rank for each in play.arrived[call.meeting]}
            else:
                late = set(_peers(play, call))
            waits_for.add_edges_from((node, rank) for rank in late)
        waits_for.add_edge(call.rank, node)
    for circle in networkx.strongly_connected_components(waits_for):
        if calls := [call for call in blocked if len(circle) > 1 and (call.meeting or call) in circle]:
            groups = {call.group for call in calls}
            cause = ", since they use groups in crossed order" if len(groups) > 1 else ""
            yield _problem("deadlock", f"ranks wait for each other{cause}", calls, names_groups=True)


def _problem(
    kind: str,
    headline: str,
    calls: Sequence[Posted],
    others: Iterable[int] = (),
    notes: Iterable[str] = (),
    *,
    names_groups: bool = False,
) -> Problem:
    callers = defaultdict(list)
    for call in sorted(calls, key=lambda call: call.rank):
        group = f" on {call.group}" if names_groups else ""
        callers[f"{_describe(call)}{group} at {call.line}"].append(call.rank)
    # The fewest first: those are the likeliest to be wrong.
    rows = [
        f"{spell_briefly(ranks)}: {text}"
        for text, ranks in sorted(callers.items(), key=lambda row: len(row[1]))
    ]
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS:] = [f"and {len(rows) - _MOST_ROWS} more"]
    message = "\n  ".join([headline, *rows, *list(notes)[:_MOST_ROWS]])
    return Problem(kind=kind, ranks=tuple(sorted({*(call.rank for call in calls), *others})), message=message)


def _describe(call: Posted) -> str:
    if not call.is_message:
        return call.signature.text
    peer = "any rank" if call.peer is None else f"rank {call.peer}"
    tag = f" with tag {call.tag}" if call.tag else ""
    return f"{call.signature.text} {'to' if call.kind == 'send' else 'from'} {peer}{tag}"
