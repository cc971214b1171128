"""Who failed in a log: its lines without their prefixes, Python's tracebacks, and reports of a rank's end."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Iterator
from typing import NamedTuple

from mpilaunch import masking
from mpilaunch.explain.last_error import LastError, Said
from mpilaunch.integrations import launchers, mpi
from mpilaunch.integrations.end_report import EndReport
from mpilaunch.model.exit_status import SIGNAL_BASE
from mpilaunch.model.watch import INSTALLED_FILES, UNKNOWN_RANK, Failure, Logged
from mpilaunch.processes import blame

_TIME = rb"\[?(?:\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} +\d+ )?\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-]\d\d:?\d\d)?\]?"
_RANK = rb"\d+:(?= |$)|\[[\w@:,.-]*\d\](?:<std\w+>)?:?|[\w.-]+ +\||\(\w+ pid=\d+\)"
_PREFIX = re.compile(rb"(?:\s*(?:%s|(?P<rank>%s)))*" % (_TIME, _RANK))
# What a rank wrote may begin in the middle of a line, after another's progress bar.
_LATE_PREFIX = re.compile(rb"\[(?:rank|default)\d+\]:|\[[\w@.-]+,\d+\]<std\w+>:")
_NUMBER = re.compile(rb"(\d+):|\[(?:rank|default)?(\d+)\]:?|\[[\w@.-]+,(\d+)\].*")
QUIET_LINES = 200  # after this many lines without a failure, the job has survived the last one
_OPEN_TRACEBACKS = 1024
_SHOWN = 200
_OWN_REPORT = EndReport(
    " first: SIG",
    "first",
    r"mpilaunch: \w+: rank (?P<rank>\d+) on (?P<host>\S+) (?:died|failed) first: (?P<name>SIG[A-Z]+)",
)
# A script's shell tells how its command has died, and so does `spawn` of its ranks.
_PARENTS_REPORTS = (
    EndReport(": line ", "line", r": line \d+: +\d+ (?P<name>Killed|Aborted|Segmentation fault|Bus error|Illegal \w+)"),
    EndReport(
        " terminated with ",
        "terminated",
        r"process (?P<rank>\d+) terminated with (?:signal (?P<name>SIG[A-Z]+)|exit code (?P<status>\d+))",
    ),
)
_REPORTS = (
    *dict.fromkeys(report for launcher in launchers.ALL for report in launcher.end_reports),
    *(report for library in mpi.ALL for report in library.end_reports),
    *_PARENTS_REPORTS,
    _OWN_REPORT,
)
_ONE_LINE_REPORTS = tuple(report for report in _REPORTS if not report.fields)
_SUMMARIES = tuple((report, re.compile(report.pattern)) for report in _REPORTS if report.fields)
_LAST_WORDS = tuple(re.compile(report.last_word) for report in _REPORTS if report.last_word)
# A block without any of these needs no closer look. Each comes with one of its words, which is quicker to find.
_TRIGGERS = {
    b"Traceback (": b"recent",
    b'", line ': b"line",
    **{report.phrase.encode(): report.word.encode() for report in _REPORTS},
}
# As Python prints it, and in the box that the rich package draws.
_FRAME = re.compile(r'(?:File "|^\s*\u2502 (?=\S+\.py:))([^"\s][^"]*?)(?:", line |:)(\d+)(?:,|$| in \S+ +\u2502)')
_EXCEPTION = re.compile(
    r"\s*([\w.]*(?:Error|Exception|Interrupt|Exit|Iteration|\.error))(?::|$)| ?((?:\w+\.)*[A-Z][a-z]\w+)(?:: |$)"
)
_CHAINS = ("During handling of the above", "The above exception was the direct", "Original Traceback")
_SURVIVED = ("Exception ignored", "--- Logging error ---")
_SPAWNED = re.compile(r"-- Process (\d+) terminated with the following error")
# Exceptions that only pass on the end of another process, such as a child, which the log tells of as well.
_RELAYED = re.compile(
    r"(?:ChildFailedError|KeyboardInterrupt|SystemExit|CalledProcessError|BrokenProcessPool|EOFError$"
    r"|BrokenPipeError|ConnectionResetError|ProcessExitedException|ProcessRaisedException|TerminatedWorkerError"
    r"|RendezvousClosedError|_queue\.Empty|^Exception:?$)"
    r"|[Ff]ailed to recv|DataLoader worker \(pid|terminated with (?:signal|exit code)|communicator was aborted"
)
_SIGNAL_NAMES = {
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Aborted": signal.SIGABRT,
    "Terminated": signal.SIGTERM,
    "Killed": signal.SIGKILL,
    "Out Of Memory": signal.SIGKILL,
    **signal.Signals.__members__,
}
_SUMMARY_LINES = 10
_CLOSING_LINES = 10  # after its last error, a program that has no launcher may print so many


class Line(NamedTuple):
    number: int
    speaker: bytes | None  # the prefix that tells one rank's lines from another's
    text: bytes
    whole: bytes


def split_line(text: bytes, first_number: int) -> Iterator[Line]:
    """A carriage return ends a progress bar, and does not count as a line."""
    for number, line in enumerate(text.split(b"\n"), first_number):
        for part in line.rstrip(b"\r").split(b"\r"):
            prefix = _PREFIX.match(part)
            assert prefix
            late = _LATE_PREFIX.search(part, prefix.end()) if b"]" in part else None
            if late:
                yield Line(number, prefix["rank"], part[prefix.end() : late.start()], part)
                yield Line(number, late[0], part[late.end() :], part[late.start() :])
            else:
                yield Line(number, prefix["rank"], part[prefix.end() :], part)


def rank_of(speaker: bytes | None) -> int | None:
    """Some prefixes hold a pid or a host instead."""
    found = _NUMBER.fullmatch(speaker or b"")
    digits = b"".join(filter(None, found.groups())) if found else b""
    return int(digits) if 0 < len(digits) < 8 else None


class Raised(NamedTuple):
    """An exception that ended a Python process."""

    first_line: int  # of its traceback
    line: int
    text: str
    where: str
    rank: int | None


class _Traceback(NamedTuple):
    line: int
    where: str = ""
    is_own: bool = False  # that place is in the program's own code
    is_chained: bool = False
    is_survived: bool = False
    rank: int | None = None


class Events:
    """Keeps only the first exception and the first death, so its memory does not grow with the log."""

    def __init__(self) -> None:
        self.raised: Raised | None = None
        self.last_raised = 0  # the line of the latest exception, of any kind
        self.death: Failure | None = None
        self._errors = LastError()
        self._survived = 0  # the line of the latest exception that Python has ignored
        self._notice = 0  # the line of a launcher's first notice that it ends the ranks
        self._raiser: bytes | None = None
        self._open: dict[bytes | None, _Traceback] = {}
        self._summary: Failure | None = None  # as far as it has been read
        self._fields: tuple[str, ...] = ()  # the patterns of its lines
        self._previous = ""
        self._next_line = 0

    @property
    def last_error(self) -> Said | None:
        """The program's own, if it stands near the first report of a rank's end, or else at the end of the log."""
        said = self._errors.said
        if said and _only_tells_of_another(said.text):
            return None
        if said and self.death:
            return said if abs(source(self.death).line - said.line) < QUIET_LINES else None
        return said if said and said.last_line + _CLOSING_LINES >= self._next_line - 1 else None

    def may_be_in(self, text: bytes, words: set[bytes]) -> bool:
        is_midway = bool(self._open or self._summary)
        return is_midway or any(word in words and trigger in text for trigger, word in _TRIGGERS.items())

    def read(self, text: bytes, first_line: int) -> None:
        """The text ends with a whole line, and may repeat lines that were read before."""
        last_line = first_line + text.count(b"\n")
        for line in split_line(text, first_line):
            if line.number >= self._next_line:
                words = line.text[:2048].decode(errors="replace").rstrip()
                self._read_traceback(line, words)
                self._read_report(line, words)
                # A program's output is often buffered, and then comes after the launcher's.
                is_settled = self.death and self.last_error and self.last_error.line <= source(self.death).line
                if not is_settled and line.number != self._survived:
                    self._errors.read(line.number, line.speaker, rank_of(line.speaker), words)
        self._next_line = last_line + 1
        self._open = {
            key: traceback for key, traceback in self._open.items() if traceback.line > last_line - 5 * QUIET_LINES
        }

    def _read_traceback(self, line: Line, words: str) -> None:
        speaker, opened = line.speaker, self._open.get(line.speaker)
        if opened is None and len(self._open) >= _OPEN_TRACEBACKS:
            return
        if any(chain in words for chain in _CHAINS):
            self._open[speaker] = _Traceback(line.number, is_chained=True)
        elif any(sign in words for sign in _SURVIVED):
            self._open[speaker] = _Traceback(line.number, is_survived=True)
        elif spawned := _SPAWNED.search(words):
            self._open[speaker] = _Traceback(line.number, rank=int(spawned[1]))
        elif "Traceback (most recent call last)" in words:
            self._open[speaker] = opened if opened and not opened.where else _Traceback(line.number)
        elif frame := _FRAME.search(words):
            opened, is_own = opened or _Traceback(line.number), not INSTALLED_FILES.search(frame[1])
            if is_own or not opened.is_own:
                opened = opened._replace(where=f"{os.path.basename(frame[1])}:{frame[2]}", is_own=is_own)
            self._open[speaker] = opened
        elif opened and opened.where and _EXCEPTION.match(words):
            del self._open[speaker]
            self._note_exception(line, words.strip(), opened)

    def _note_exception(self, line: Line, text: str, traceback: _Traceback) -> None:
        if traceback.is_survived:
            self._survived = line.number
            return
        is_new_failure = line.number > self.last_raised + QUIET_LINES
        is_same_chain = traceback.is_chained and line.speaker == self._raiser
        ends_chain = self.raised and is_same_chain and traceback.line - self.raised.line < _SUMMARY_LINES
        self.last_raised = line.number
        if _only_tells_of_another(text):
            return
        if self.raised and not (ends_chain or is_new_failure):
            return  # the first one stands
        rank = rank_of(line.speaker) if traceback.rank is None else traceback.rank
        first_line = self.raised.first_line if self.raised and ends_chain else traceback.line
        shown = masking.masked(text)[:_SHOWN]
        self.raised, self._raiser = Raised(first_line, line.number, shown, traceback.where, rank), line.speaker

    def _read_report(self, line: Line, words: str) -> None:
        # Open MPI wraps its messages, so a sentence may have begun on the line before.
        joined, self._previous = f"{self._previous} {words.strip()}", words.strip()
        if self._read_summary(line, words):
            return
        for report in _ONE_LINE_REPORTS:
            if report.phrase not in joined:
                continue
            # The line alone comes first, or a report on the line before would hide its own.
            found = re.search(report.pattern, words) or re.search(report.pattern, joined)
            if found and report.is_notice:
                self._notice = self._notice or line.number
            elif found:
                self._note_death(_filled(_begun(report, line, found[0]), found))
        for pattern in _LAST_WORDS:
            if self.death and (found := pattern.search(words)):
                self._note_death(_filled(self.death, found))

    def _read_summary(self, line: Line, words: str) -> bool:
        """For a report of several lines. Return whether this line is within one."""
        if self._summary and line.number > source(self._summary).line + _SUMMARY_LINES:
            self._summary = None
        is_continued = self._summary and any(re.search(pattern, words) for pattern in self._fields)
        for report, first_line in _SUMMARIES:
            if not is_continued and first_line.search(words):
                self._summary, self._fields = _begun(report, line, words.strip()), report.fields
        if not self._summary:
            return False
        for found in filter(None, (re.search(pattern, words) for pattern in self._fields)):
            self._summary = _filled(self._summary, found)
        if self._summary.status:
            self._note_death(self._summary)
            self._summary = None
        return True

    def _note_death(self, death: Failure) -> None:
        if not (death.status or death.cause):
            return
        # Launchers end the other ranks with KILL too.
        death = death._replace(may_be_launchers=death.signal == signal.SIGKILL and not source(death).is_root)
        if not self.death or not _is_sequel(death, self.death, self._notice):
            self.death = min(self.death or death, death, key=blame.order)


def _only_tells_of_another(error: str) -> bool:
    """Return whether the fault is another process's."""
    return any(pattern.search(error) for pattern in (blame.LOST_PEER, blame.TIMED_OUT, _RELAYED))


def source(death: Failure) -> Logged:
    assert death.logged
    return death.logged


def _is_sequel(later: Failure, earlier: Failure, notice: int) -> bool:
    """Return whether the log itself shows that the later report follows from the earlier one."""
    if earlier.cause and later.signal == signal.SIGABRT and later.rank in (earlier.rank, UNKNOWN_RANK):
        return True  # some MPIs end a rank that has called MPI_Abort in that way
    if source(earlier).status_may_be_signal and (later.status or 0) > 0 and later.status == earlier.status:
        return True  # an outer launcher repeats the inner one's exit code
    if not (source(earlier).follows_notice and source(later).follows_notice):
        return False
    if later.signal == signal.SIGKILL and notice:
        return True  # the launcher has sent it
    # The launcher has not sent that one, and ranks that lose their peer exit with an error, or crash.
    return earlier.signal == signal.SIGKILL and not 0 < notice < source(earlier).line


def _begun(report: EndReport, line: Line, excerpt: str) -> Failure:
    logged = Logged(
        line.number,
        masking.masked(excerpt)[:_SHOWN],
        is_root=report.is_root,
        follows_notice=report.follows_notice,
        status_may_be_signal=report.status_may_be_signal,
    )
    return Failure(launch="", rank=UNKNOWN_RANK, host="", pid=0, time=line.number, cause=report.act, logged=logged)


def _filled(death: Failure, found: re.Match[str]) -> Failure:
    fields = {name: value for name, value in found.groupdict().items() if value}
    numbers = {name: int(fields[name][:9]) for name in ("rank", "signal", "status") if name in fields}
    number = numbers.get("signal") or _SIGNAL_NAMES.get(fields.get("name", "").strip(), 0)
    if numbers.get("status", 0) - SIGNAL_BASE in (*blame.CRASHES, signal.SIGKILL):  # as a shell reports it
        number = numbers["status"] - SIGNAL_BASE
    return death._replace(
        rank=numbers.get("rank", death.rank),
        host=fields.get("host", death.host),
        status=-number or numbers.get("status", death.status),
    )
