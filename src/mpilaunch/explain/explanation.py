"""Putting what a log says in order: the first failure, its cause, and what only followed."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from mpilaunch.explain import readings, signals
from mpilaunch.explain.culprit import Culprit, Stuck, Waits
from mpilaunch.explain.log_events import QUIET_LINES, Events, Raised, source
from mpilaunch.model.catalogue import RULES, Role
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.watch import UNKNOWN_RANK, Failure
from mpilaunch.processes import blame

PROGRAM_ERROR = "program-error"
_KILLED, _CRASHED, _FAILED = "oom-kill", "fatal-signal", "rank-failed"
_ENDED, _DEADLOCK, _STUCK = "ended-from-outside", "deadlock", "rank-stuck"
_BY_LAUNCHER, _BY_SCHEDULER = "launcher-ended", "scheduler-ended"
_TIMED_OUT, _NOT_JOINED = "collective-timeout", "rendezvous-failed"
_SILENT_DEATHS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS)
_MESSAGE_LINES = 6  # an exception's message may go on below its first line
_LONG_MESSAGE = re.compile(r"NCCL|MPI|:$")  # these tell the cause on a later line
_OWN_FINDING = re.compile(r"mpilaunch: \w+: (.*?)(?: \[[a-z-]+\])?$")
_KILL_FIX = "look for an OOM kill in `dmesg` or `sacct`; if there is one, ask for more memory"


class Certainty(IntEnum):
    SURE = 0
    OWN = 1  # a finding that mpilaunch itself has printed
    HINT = 2


class Match(NamedTuple):
    """A rule's phrase in a log. The better one sorts first."""

    certainty: Certainty
    log: int
    line: int
    minus_parts: int  # a phrase of more parts says more
    rule: str
    name: str
    excerpt: str
    passage: str  # its line and those around it
    rank: int


class ScannedLog(NamedTuple):
    number: int
    name: str
    events: Events
    named: frozenset[str] = frozenset()  # the rules whose phrases its exception has, even if they came earlier too


class Explanation(NamedTuple):
    findings: list[Finding]
    culprit: Culprit | None  # if ranks waited for another
    lines: dict[str, int]  # on which each rule's phrase stands
    last_error: Finding | None  # among the findings, the one that quotes the program


class _Place(IntEnum):
    FIRST_CAUSE = 0
    FIRST_FAILURE = 1
    OTHER_CAUSE = 2  # a sure sign of something that did not end the job
    POSSIBLE_CAUSE = 3
    SYMPTOM = 4
    ASIDE = 5
    SEQUEL = 6


_Placed = dict[str, tuple[_Place, Finding]]


def tell(matches: Sequence[Match], logs: Sequence[ScannedLog], waits: Waits) -> Explanation:
    """Most likely first. A log is no proof, so a sure sign is a warning, and all else is an info."""
    raising = next((log for log in logs if _own_exception(log, waits)), None)
    dying = next((log for log in (raising, *logs) if log and _own_death(log, waits)), None)
    death = dying.events.death if dying else None
    raised = raising.events.raised if raising else None
    if waits.timeout and not (raised or death):
        matches = [match for match in matches if not _is_about_victim(match)]
    if death and raised and _has_come_first(death, raised):
        raised = None
    if sender := next(filter(_names_sender, matches), None):
        matches, death = _without_effects_of(sender, matches, death)
    ordered = _best_first(_without_false_leads(matches, raised, death))
    placed = {match.rule: (_place(match), _from_phrase(match)) for match in ordered}
    if sender and death and _BY_LAUNCHER in placed:
        placed[_BY_LAUNCHER] = _Place.SEQUEL, _demoted(placed[_BY_LAUNCHER][1], "this came after the first failure")[1]
    erring = next((log for log in (dying, *logs) if log and log.events.last_error), None)
    has_cause = raised or waits.timeout or waits.stuck or (sender and not death) or PROGRAM_ERROR in placed
    last_error = _last_error(erring, ordered, death) if erring and not has_cause else None
    if erring and last_error:  # after any cause that the catalogue knows, and before the launcher's report of a status
        _set_aside_survived(placed, ordered, erring)
        placed[PROGRAM_ERROR] = (_Place.POSSIBLE_CAUSE, last_error)
    if raising and raised:
        own = [match for match in ordered if match.log == raising.number and RULES[match.rule].role <= Role.SYMPTOM]
        _add_exception(placed, own, raising, raised, death)
    elif dying and death:
        _add_death(placed, death, _quote(dying.name, source(death).line, source(death).excerpt))
    failed = (_rank(raised, death),) if raised else (death.rank,) if death else ()
    culprit = _add_waits(placed, waits, failed)
    findings = [found for _, found in sorted(placed.values(), key=lambda pair: pair[0])]
    return Explanation(findings, culprit, {match.rule: match.line for match in ordered}, last_error)


def _quote(name: str, line: int, excerpt: str) -> str:
    return f"{name}:{line}: {excerpt}" if name else f"the job said: {excerpt}"


def _who(rank: int | None, otherwise: str) -> str:
    return otherwise if rank in (None, UNKNOWN_RANK) else f"rank {rank}"


def _at(name: str, line: int) -> str:
    return f" ({name}:{line})" if name else ""


def _names_sender(match: Match) -> bool:
    """Return whether it tells who has ended the job. srun cancels a step for many reasons, so that names nobody."""
    is_cancelled = match.rule == _ENDED and "*** JOB" in match.passage
    return is_cancelled or (match.rule in (_BY_LAUNCHER, _BY_SCHEDULER) and match.certainty is Certainty.SURE)


def _without_effects_of(
    sender: Match, matches: Sequence[Match], death: Failure | None
) -> tuple[list[Match], Failure | None]:
    """The ends that follow were that one's doing, so a KILL among them is no sign of a shortage of memory."""
    earlier = death if death and source(death).line < sender.line else None
    effects = (_ENDED,) if earlier else (_ENDED, _KILLED)
    guesses = [match for match in matches if match.certainty is Certainty.HINT and match.rule in effects]
    return [match for match in matches if match == sender or match not in guesses], earlier


def _last_error(log: ScannedLog, matches: Sequence[Match], death: Failure | None) -> Finding | None:
    """Return None if a rule knows that line, or if a signal has ended the program and not its error."""
    said = log.events.last_error
    was_killed = death and (death.signal not in (0, signal.SIGABRT) or blame.was_told_to_end(death))
    own = (match.line for match in matches if match.log == log.number)
    if not said or was_killed or any(said.line - 1 <= line <= said.last_line + 1 for line in own):
        return None
    # Unless it has aborted, the rank that a launcher names is only the first that left.
    has_aborted = death and death.cause and death.rank != UNKNOWN_RANK
    rank = death.rank if death and has_aborted and said.rank is None else said.rank
    # A log that tells of no end may be a healthy job's. A job's last words have no name, and are read after a failure.
    deed = " stopped with" if death or not log.name else "'s last error was"
    message = f'{_who(rank, "the program")}{deed} "{said.text}"{_at(log.name, said.line)}'
    return finding(PROGRAM_ERROR, Severity.INFO, message)._replace(ranks=() if rank is None else (rank,))


def _set_aside_survived(placed: _Placed, matches: Sequence[Match], log: ScannedLog) -> None:
    """A hint from long before the program's last error, such as a connection that was tried again, is not its cause."""
    said = log.events.last_error
    for match in matches:
        place, found = placed[match.rule]
        if said and place is _Place.POSSIBLE_CAUSE and match.log == log.number and match.line < said.line - QUIET_LINES:
            placed[match.rule] = _Place.ASIDE, _demoted(found, "the job went on after this")[1]


def _own_exception(log: ScannedLog, waits: Waits) -> bool:
    """Return whether the log has an exception that is neither a victim's, nor from long before the timeout."""
    raised, timeout = log.events.raised, waits.first_lines.get(log.number)
    if not (raised and timeout):
        return bool(raised)
    if raised.line >= timeout:
        return raised.rank is not None and raised.rank not in waits.victims()
    return raised.line > timeout - QUIET_LINES and raised.rank not in waits.victims()


def _own_death(log: ScannedLog, waits: Waits) -> bool:
    """Return whether the log tells of a rank's end that the waiting does not account for."""
    death = log.events.death
    if not (death and (waits.timeout or waits.stuck)):
        return bool(death)
    if death.rank in waits.victims() or blame.was_told_to_end(death):
        return False
    if waits.stuck and (waits.stuck.has_ended_job or death.may_be_launchers):
        return False
    # After a timeout, ranks exit or abort, and the launcher kills the rest.
    is_earlier = source(death).line < waits.first_lines.get(log.number, math.inf)
    return is_earlier or (source(death).is_root and death.signal in _SILENT_DEATHS)


def _is_about_victim(match: Match) -> bool:
    """NCCL's watchdog ends its rank with a C++ exception and SIGABRT, and the launcher then ends the others."""
    is_guess = match.certainty is Certainty.HINT and match.rule in (_KILLED, _ENDED)
    return is_guess or match.rule in (PROGRAM_ERROR, _CRASHED, _FAILED)


def _add_waits(placed: _Placed, waits: Waits, failed: Sequence[int | None]) -> Culprit | None:
    """Return whom the ranks waited for. What the watch saw counts for more than what the timeouts suggest.

    `failed` holds the rank that failed by itself, if one did, or None if its number is unknown.
    """
    stuck = waits.stuck
    if stuck and _is_outdated(stuck, failed, waits):
        _, aside = _demoted(_of_stuck(stuck), "the job failed in another way")
        placed[_STUCK] = (_Place.ASIDE, aside)
        stuck = None
    if stuck:
        others = {rule: pair for rule, pair in placed.items() if rule != _STUCK}
        placed.clear()  # among equals, the earlier entry comes first
        placed.update({_STUCK: (_Place.FIRST_CAUSE, _of_stuck(stuck)), **others})
    if not waits.timeout:
        return stuck.culprit if stuck else None
    rule = _NOT_JOINED if waits.is_at_start else _TIMED_OUT
    evidence = _quote(waits.timeout.name, waits.timeout.line, waits.timeout.excerpt)
    if stuck or failed or _DEADLOCK in placed:
        message = f"{waits.opening()}, which is only a consequence."
        placed[rule] = (_Place.SEQUEL, finding(rule, Severity.INFO, message, evidence)._replace(fix=""))
        return stuck.culprit if stuck else _failed_rank(placed, waits)
    verdict = waits.verdict()
    if waits.is_at_start and not verdict.culprit:
        return None  # the rule's own advice, on addresses and counts, is the best there is
    found = finding(rule, Severity.INFO, verdict.message, evidence, *verdict.remarks, fix=verdict.fix)
    if verdict.culprit:
        found = found._replace(ranks=verdict.culprit.ranks, hosts=verdict.culprit.hosts)
    # It keeps the place of its phrase, so that a fabric's error above it still comes first.
    place, phrase = placed.get(rule, (_Place.POSSIBLE_CAUSE, found))
    placed[rule] = (place, found._replace(severity=phrase.severity))
    return verdict.culprit


def _is_outdated(stuck: Stuck, failed: Sequence[int | None], waits: Waits) -> bool:
    """A rank may hold up the job for a while, as with a checkpoint, and then go on."""
    has_other_failed = any(rank not in stuck.culprit.ranks for rank in failed)
    return not stuck.has_ended_job and (has_other_failed or waits.victims().issuperset(stuck.culprit.ranks))


def _of_stuck(stuck: Stuck) -> Finding:
    evidence = _quote(stuck.quote.name, stuck.quote.line, "mpilaunch saw this while the job ran")
    found = finding(_STUCK, Severity.WARNING, stuck.message, evidence)
    return found._replace(ranks=stuck.culprit.ranks, hosts=stuck.culprit.hosts)


def _failed_rank(placed: _Placed, waits: Waits) -> Culprit | None:
    first = min(placed.values(), key=lambda pair: pair[0])[1]
    return Culprit(first.ranks, first.hosts) if first.ranks and waits.victims().isdisjoint(first.ranks) else None


def _without_false_leads(matches: Sequence[Match], raised: Raised | None, death: Failure | None) -> list[Match]:
    if raised or (death and not blame.may_be_by(death, signal.SIGKILL) and not blame.was_told_to_end(death)):
        # Any KILL was then the launcher's, for the other ranks.
        matches = [match for match in matches if (match.rule, match.certainty) != (_KILLED, Certainty.HINT)]
    if failure := raised or (source(death) if death and death.cause else None):
        # Slurm cancels the step of a rank that aborts.
        later = [match for match in matches if match.rule == _ENDED and match.line > failure.line]
        matches = [match for match in matches if match not in later or _names_sender(match)]
    if death and death.cause:  # it has aborted, which some MPIs do with a signal
        matches = [match for match in matches if match.rule != _CRASHED or match.line < source(death).line]
    # C++ prints an exception's type on one line, and on the next its message, which another rule may know.
    starts = {(match.log, match.line) for match in matches if match.rule != PROGRAM_ERROR}
    return [match for match in matches if match.rule != PROGRAM_ERROR or (match.log, match.line + 1) not in starts]


def _best_first(matches: Sequence[Match]) -> list[Match]:
    """Another reading of a sure sign's own line comes before other hints."""
    sure_lines = {(match.log, match.line) for match in matches if match.certainty is Certainty.SURE}
    return sorted(matches, key=lambda match: (match.certainty, (match.log, match.line) not in sure_lines, match))


def _add_exception(
    placed: _Placed, matches: Sequence[Match], log: ScannedLog, raised: Raised, death: Failure | None
) -> None:
    naming = [match for match in matches if match.rule in log.named or _names(match, raised)]
    last_raised, evidence = log.events.last_raised, _quote(log.name, raised.line, raised.text)
    for match in matches:
        place, found = placed[match.rule]
        if match in naming:
            found = _by_rank(found, raised, death)
            origin = f"{_who(_rank(raised, death), 'the program')} raised that at {raised.where}"
            sentence = origin if match.rule in log.named else _sentence(raised, death)
            found = found._replace(evidence=(*found.evidence, sentence))
            placed[match.rule] = (min(place, _Place.FIRST_FAILURE), found)
        elif place is _Place.FIRST_CAUSE and match.line < raised.first_line - QUIET_LINES:
            placed[match.rule] = _demoted(found, "the job went on after this")
        elif match.certainty is Certainty.SURE and not naming and raised.line < match.line <= last_raised + QUIET_LINES:
            placed[match.rule] = _demoted(found, "this came after the first failure")
    if not naming:
        is_first = all(place is not _Place.FIRST_CAUSE for place, _ in placed.values())
        opening = "The first failure is the program's own exception" if is_first else "There is also an exception"
        found = finding(PROGRAM_ERROR, Severity.INFO, f"{opening}: {_sentence(raised, death)}", evidence)
        placed[PROGRAM_ERROR] = (_Place.FIRST_FAILURE, _by_rank(found, raised, death))


def _demoted(found: Finding, why: str) -> tuple[_Place, Finding]:
    return _Place.OTHER_CAUSE, found._replace(severity=Severity.INFO, evidence=(*found.evidence, why))


def _has_come_first(death: Failure, raised: Raised) -> bool:
    """A rank that is killed says nothing, so another's exception can stand above it in the log."""
    is_another = raised.rank is None or raised.rank != death.rank
    return source(death).is_root and is_another and death.signal in _SILENT_DEATHS


def _names(match: Match, raised: Raised) -> bool:
    """What stands just below a traceback may as well be the launcher's report of the end."""
    if match.certainty is Certainty.OWN or not raised.first_line <= match.line <= raised.line + _MESSAGE_LINES:
        return False
    return match.line <= raised.line or bool(_LONG_MESSAGE.search(raised.text))


def _place(match: Match) -> _Place:
    role = RULES[match.rule].role
    if role is Role.CAUSE:
        return _Place.POSSIBLE_CAUSE if match.certainty is Certainty.HINT else _Place.FIRST_CAUSE
    return _Place[role.name]


def _from_phrase(match: Match) -> Finding:
    """The message is this job's: what a reading makes of the passage, or else its own words."""
    rule, is_hint = RULES[match.rule], match.certainty is Certainty.HINT
    severity = Severity.INFO if is_hint or rule.role is Role.SEQUEL else Severity.WARNING
    place = _at(match.name, match.line)
    if match.certainty is Certainty.OWN and (own := _OWN_FINDING.search(match.excerpt)):
        return finding(match.rule, severity, f"{own[1]}{place}", "mpilaunch said this while the job ran")
    is_doubtful = is_hint and rule.role is Role.CAUSE
    if reading := readings.of(match.rule, match.passage):
        quote = _quote(match.name, match.line, match.excerpt)
        doubts = ["this log does not prove that the job failed of it"] if is_doubtful else []
        return finding(match.rule, severity, reading.message, quote, *doubts, fix=reading.fix)
    doubt = "One possible cause, which this log does not prove: " if is_doubtful else ""
    fix = _KILL_FIX if is_hint and match.rule == _KILLED else ""
    message = f'{_who(match.rank, "the job")} said "{match.excerpt}"{place}'
    return finding(match.rule, severity, message, f"{doubt}{rule.why}", fix=fix)


def _rank(raised: Raised, death: Failure | None) -> int | None:
    """Without a prefix on its lines, it is the rank that the launcher names."""
    if raised.rank is None and death and not death.signal and death.rank != UNKNOWN_RANK:
        return death.rank
    return raised.rank


def _by_rank(found: Finding, raised: Raised, death: Failure | None) -> Finding:
    rank = _rank(raised, death)
    hosts = (death.host,) if death and death.host and death.rank == (UNKNOWN_RANK if rank is None else rank) else ()
    return found._replace(ranks=() if rank is None else (rank,), hosts=hosts)


def _sentence(raised: Raised, death: Failure | None) -> str:
    rank = _rank(raised, death)
    return f"{'it' if rank is None else f'rank {rank}'} raised {raised.text}, at {raised.where}"


def _add_death(placed: _Placed, death: Failure, evidence: str) -> None:
    """Where a cause is known, the launcher's summary only adds who met it."""
    who = f"{_who(death.rank, 'a rank')} on {death.host}" if death.host else _who(death.rank, "a process")
    ranks = () if death.rank == UNKNOWN_RANK else (death.rank,)
    hosts = (death.host,) if death.host else ()
    if death.signal in blame.CRASHES or blame.may_be_by(death, signal.SIGSEGV):  # hardly a program exits with 11
        number = signal.Signals(death.signal or signal.SIGSEGV)
        message = f"The first failure is a crash: {who} died of {number.name}; {signals.FATAL[number].cause}."
        fix = signals.fix_for(number, is_python="python" in source(death).excerpt or source(death).is_root)
        found, place = finding(_CRASHED, Severity.INFO, message, evidence, fix=fix), _Place.SYMPTOM
    elif blame.may_be_by(death, signal.SIGKILL):
        message = f"SIGKILL ended {who}. That may have been the kernel for want of memory, a scheduler, or a person."
        found, place = finding(_KILLED, Severity.INFO, message, evidence, fix=_KILL_FIX), _Place.POSSIBLE_CAUSE
    elif blame.was_told_to_end(death) and _FAILED in placed:
        return  # by its launcher, after another rank's failure
    elif blame.was_told_to_end(death):
        message = f"Nothing failed first: {who} was told to end, by a person, a scheduler or a script."
        found, place = finding(_ENDED, Severity.INFO, message, evidence), _Place.SYMPTOM
    else:
        ending = f"died of signal {death.signal}" if death.signal else f"exited with status {death.status}"
        message = f"The first to fail was {who}: it {death.cause or ending}."
        found, place = finding(_FAILED, Severity.INFO, message, evidence), _Place.SYMPTOM
    top = min(placed, key=lambda rule: placed[rule][0], default="")
    if top and placed[top][0] is _Place.FIRST_CAUSE:
        placed[top] = (_Place.FIRST_CAUSE, placed[top][1]._replace(ranks=ranks, hosts=hosts))
    elif found.rule not in placed or placed[found.rule][1].severity is Severity.INFO:
        placed[found.rule] = (place, found._replace(ranks=ranks, hosts=hosts))
