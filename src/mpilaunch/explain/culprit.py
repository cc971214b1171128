"""Whom the ranks of a log waited for.

The rank that reports a timeout has made its call. The one at fault has not, so it has nothing to time out, and often
says nothing at all. It is found by elimination, unless mpilaunch or PyTorch has named it. Elimination gives only
candidates: a launcher ends all ranks at the first timeout, also those whose own was about to come.
"""

from __future__ import annotations

import re
import signal
from typing import NamedTuple

from mpilaunch import masking, units
from mpilaunch.explain.log_events import Line, rank_of, split_line
from mpilaunch.integrations import host_lists
from mpilaunch.processes import blame
from mpilaunch.watch.stack_tree import numbered

_SHOWN = 200
# A block without any of these needs no closer look. Each comes with one of its words, which is quicker to find.
_TRIGGERS = {
    b"Timed out ": b"timed",
    b"imeout": b"timeout",
    b"timing out": b"timing",
    b"monitoredBarrier": b"monitoredbarrier",
    b"ast enqueued": b"enqueued",
    b"exitcode ": b"exitcode",
    b" peer": b"peer",
    b"ncclRemoteError": b"ncclremoteerror",
    b"[rank-stuck]": b"stuck",
    b"mpilaunch: the job failed: ": b"failed",
}
# Only these give a rank in the whole job. PyTorch's "[Rank 3]" counts within a group, and srun's "3:" may be a node.
_TORCH_PREFIX = re.compile(rb"\[rank(\d{1,6})\]:")
_RANK_IN_GROUP = re.compile(r"\bRank (\d{1,6})(?:\]| successfully reached)")
_WORLD_SIZE = re.compile(r"(?:\d/(?=\d+ clients joined)|world_size=)(\d{1,6})")
_AT_START = re.compile(r"waiting for clients|initializing process group|wait timeout after|Socket Timeout")
# At a timeout, NCCL's other ranks say whose it was, and how far they have come in one process group.
_PASSED_ON = re.compile(r"due to a collective timeout from +rank (\d{1,6})")
_COUNTS = re.compile(
    r"\[PG (?:ID )?(?P<group>\d+) .*[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d{1,18})"
    r", last completed (?:NCCL )?work: (?P<completed>-?\d{1,18})"
)
_RANKS = r"(?P<ranks>\d{1,6}(?:(?:-|, ?)\d{1,6}){0,99})"
_NAMED_BY_TORCH = (
    re.compile(rf"Ranks? {_RANKS} failed to pass monitoredBarrier"),
    re.compile(r"keys: /?default_pg/0//cpu//0/(?P<ranks>\d{1,6})$"),  # Gloo waits for that rank's address
)
# torchrun's summary, which lists each rank of its node that did not succeed.
_SUMMARY_FIELD = re.compile(r"\s*(host|rank|exitcode) +: (\S+)")
_OWN_END = re.compile(rf"[1-9]\d*|-{signal.SIGABRT:d}")
_OWN_LINE = re.compile(r"mpilaunch: (?P<severity>warning|error): (?P<message>.*) \[rank-stuck\]")
_OWN_LAST_LINE = re.compile(r"mpilaunch: the job failed: [^;]*(?:gave up waiting|stood still); (?P<message>.*)")
# A message gives a host only for its culprits: those that hold up the job, or each one that has not joined.
_OWN_CULPRIT = re.compile(rf"ranks? {_RANKS}\S* on (?P<hosts>\S+) (?:holds? up the job|is in)")
_LOOK_NEXT_TIME = "with mpilaunch in front, the job says where each rank stands before the timeout comes"
_PLACE = re.compile(r"\(([^\s()]+:\d+)\)")


class Culprit(NamedTuple):
    """The ranks that the others waited for, or may have."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...] = ()
    where: str = ""


class Quote(NamedTuple):
    log: int
    line: int
    name: str
    excerpt: str


class Stuck(NamedTuple):
    """What mpilaunch's watch said while the job ran."""

    quote: Quote
    message: str
    culprit: Culprit
    has_ended_job: bool


class TimeoutVerdict(NamedTuple):
    culprit: Culprit | None
    message: str
    fix: str
    remarks: tuple[str, ...] = ()


class _Counts(NamedTuple):
    """The numbers of a rank's latest calls of NCCL."""

    enqueued: int
    completed: int

    @property
    def is_waiting(self) -> bool:
        return self.enqueued > self.completed


class Waits:
    """What all logs of one job say of its ranks' waiting. Reading a line twice changes nothing."""

    def __init__(self) -> None:
        self.timeout: Quote | None = None  # the first
        self.is_at_start = False  # that one came before the ranks had found each other
        self.first_lines: dict[int, int] = {}  # of each log that tells of a timeout
        self.stuck: Stuck | None = None  # the latest
        self._size = 0
        self._timed_out: set[int] = set()
        self._labels: set[int] = set()  # of timeouts without PyTorch's own prefix
        self._has_unprefixed = False
        self._lost_peer: set[int] = set()
        self._named: set[int] = set()
        self._counts: dict[str, dict[int, _Counts]] = {}  # by process group and rank
        self._hosts: dict[int, str] = {}  # of the ranks in torchrun's summary
        self._ended_by_itself: set[int] = set()

    def read(self, log: int, name: str, text: bytes, first_line: int, words: set[bytes]) -> None:
        if b"rank" in words:
            self._size = max([self._size, *(int(rank) + 1 for rank in set(_TORCH_PREFIX.findall(text)))])
        if not any(word in words and trigger in text for trigger, word in _TRIGGERS.items()):
            return
        summaries: dict[bytes | None, dict[str, str]] = {}
        for line in split_line(text, first_line):
            said = line.text[:2048].decode(errors="replace").rstrip()
            if field := _SUMMARY_FIELD.match(said):
                self._read_summary(summaries.setdefault(line.speaker, {}), field[1], field[2])
            elif own := _OWN_LINE.search(said):
                self._read_own(_quote(log, name, line, said), own["message"], is_final=own["severity"] == "error")
            elif own := _OWN_LAST_LINE.search(said):
                self._read_own(_quote(log, name, line, said), own["message"], is_final=True)
            elif "mpilaunch: " not in said:  # it quotes the ranks, without their prefixes
                self._read_rank(log, name, line, said)

    def _read_summary(self, fields: dict[str, str], name: str, value: str) -> None:
        fields[name] = value
        if name == "exitcode" and re.fullmatch(r"[0-9]{1,6}", rank := fields.pop("rank", "")):
            self._hosts[int(rank)] = fields.get("host", "") or self._hosts.get(int(rank), "")
            if _OWN_END.fullmatch(value):
                self._ended_by_itself.add(int(rank))

    def _read_own(self, quote: Quote, said: str, *, is_final: bool) -> None:
        message = masking.masked(said)
        named = list(_OWN_CULPRIT.finditer(message))
        if not named:
            return  # all ranks poll, so none is the culprit
        ranks = sorted({rank for found in named for rank in _ranks(found["ranks"])})
        hosts = dict.fromkeys(host for found in named for host in _hosts(found["hosts"]))
        place = _PLACE.search(message[named[0].end() :].partition(";")[0])
        culprit = Culprit(tuple(ranks), tuple(hosts), place[1] if place else "")
        self.stuck = Stuck(quote, message, culprit, has_ended_job=is_final)

    def _read_rank(self, log: int, name: str, line: Line, said: str) -> None:
        prefixed = rank_of(line.speaker) if _TORCH_PREFIX.match(line.speaker or b"") else None
        in_group = _RANK_IN_GROUP.search(said)
        rank = int(in_group[1]) if prefixed is None and in_group else prefixed
        if rank is not None and (counts := _COUNTS.search(said)):
            group = self._counts.setdefault(counts["group"], {})
            group[rank] = _Counts(int(counts["enqueued"]), int(counts["completed"]))
        if passed_on := _PASSED_ON.search(said):
            rank = int(passed_on[1])
        elif not blame.TIMED_OUT.search(said):
            if prefixed is not None and blame.LOST_PEER.search(said) and "SignalException" not in said:
                self._lost_peer.add(prefixed)
            return
        self.first_lines.setdefault(log, line.number)
        if not self.timeout:
            self.timeout, self.is_at_start = _quote(log, name, line, said), bool(_AT_START.search(said))
        if rank is not None:
            self._timed_out.add(rank)
        else:
            self._has_unprefixed = True
            if (label := rank_of(line.speaker)) is not None:
                self._labels.add(label)
        if size := _WORLD_SIZE.search(said):
            self._size = max(self._size, int(size[1]))
        for named in filter(None, (pattern.search(said) for pattern in _NAMED_BY_TORCH)):
            self._named |= _ranks(named["ranks"])

    def victims(self) -> set[int]:
        """Return the ranks that timed out."""
        # C++ repeats a rank's timeout without its prefix, so the summary counts only if no timeout has one.
        if self._timed_out or not self._has_unprefixed:
            return self._timed_out
        return self._ended_by_itself if self._hosts else self._labels

    def opening(self) -> str:
        return f"{numbered(self.victims()).capitalize() if self.victims() else 'A rank'} timed out waiting"

    def verdict(self) -> TimeoutVerdict:
        """Return what the timeouts show by themselves."""
        victims = self.victims()
        waiting = victims | {rank for group in self._counts.values() for rank in group if group[rank].is_waiting}
        opening = self.opening()
        if named := self._named - waiting:
            return self._blaming(named, f"{opening} for {numbered(named)}, as PyTorch says.")
        if not victims:
            return TimeoutVerdict(
                None, f"{opening} for another. The log does not say which ranks they were.", _LOOK_NEXT_TIME
            )
        seen = set(self._hosts).union(*self._counts.values())
        others = set(range(max(self._size, *(rank + 1 for rank in seen | victims)))) - waiting
        # A rank that then lost its peer was in a call too, unless it had only come late.
        others = others - self._lost_peer or others
        if not others:
            reasons = "Their calls may not match, the network may have failed, or the rank at fault is in another log."
            message = f"{opening}, and the log shows no rank that did not wait. {reasons}"
            return TimeoutVerdict(None, message, "give explain the logs of all nodes at once; " + _LOOK_NEXT_TIME)
        for group in self._counts.values():
            awaited = [counts.completed + 1 for counts in group.values() if counts.is_waiting]
            if awaited and (behind := others & group.keys()):
                return self._blaming(behind, f"{opening}, and {numbered(behind)} had not made {_call(min(awaited))}.")
        candidates = others & seen or others
        remarks = [f"the log does not tell how {numbered(others - candidates)} ended"] if others - candidates else []
        which = "it is" if len(candidates) == 1 else "one of them is"
        message = f"{opening}. No timeout came from {numbered(candidates)}, so {which} the likely culprit."
        return self._blaming(candidates, message, *remarks)

    def _blaming(self, ranks: set[int], message: str, *remarks: str) -> TimeoutVerdict:
        hosts = tuple(sorted({self._hosts.get(rank, "") for rank in ranks} - {""}))
        fix = f"read what {numbered(ranks)} printed last; {_LOOK_NEXT_TIME}"
        return TimeoutVerdict(Culprit(tuple(sorted(ranks)), hosts), message, fix, remarks)


def _quote(log: int, name: str, line: Line, said: str) -> Quote:
    """A timeout's message may begin with a long path into PyTorch's source."""
    text = masking.masked(said).strip()
    found = blame.TIMED_OUT.search(text)
    start = found.start() if found and found.end() > _SHOWN else 0
    return Quote(log, line.number, name, text[start : start + _SHOWN])


def _call(number: int) -> str:
    """NCCL's calls count from 1, and the last completed one is -1 until there is one."""
    return f"that call, which is number {max(number, 1)} in its process group"


def _ranks(listed: str) -> set[int]:
    return set(units.parse_ranges(listed.replace(" ", "")))


def _hosts(listed: str) -> tuple[str, ...]:
    try:
        return tuple(host_lists.expand(listed))
    except ValueError:  # a long list is cut short
        return ()
