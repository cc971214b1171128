"""How two runs differ, and which of the differences a failure is told with.

Only what was seen of both runs is compared: a job that dies early has loaded fewer libraries, and that is no change.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from mpilaunch import text
from mpilaunch.history import known
from mpilaunch.integrations import host_lists
from mpilaunch.model.enums import Position, Severity, Word
from mpilaunch.model.exit_status import SIGNAL_BASE
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.history import Blamed, Run, RunResult, Setup

RULE = "changed-since-success"
_MOST_TOLD, _MOST_LISTED = 5, 3
_VALUE_WIDTH = 100
_SHORTEST_NAME = 3  # a shorter one is in any text
_SETTLED_SECONDS = 10  # a younger job may not have chosen its transports yet


class Topic(Word):
    """Where the failure points at none, they are told in this order. One change often brings the later ones about."""

    PROFILE = "profile"
    SETTING = "setting"
    MODULE = "module"
    INTERPRETER = "interpreter"
    PACKAGE = "package"
    LIBRARY = "library"
    VARIABLE = "variable"
    SIZE = "size"
    CODE = "code"
    LAUNCHER = "launcher"
    TRANSPORT = "transport"
    NODE = "node"
    SYSTEM = "system"


# All of their names are known, so a name that one run lacks is a difference.
_WHOLLY_KNOWN = (Topic.SETTING, Topic.MODULE, Topic.PACKAGE, Topic.VARIABLE)
# A value that has changed from one success to the next is one that its user varies. A version only moves on.
_VARIED_ON_PURPOSE = (Topic.SETTING, Topic.VARIABLE, Topic.SIZE)
_ARGUMENTS, _FILE, _COMMIT, _TEXT = "arguments", "path", "commit", "checksum"
Values = dict[Topic, dict[str, str]]


class Difference(NamedTuple):
    topic: Topic
    name: str
    before: str | None
    after: str | None

    @property
    def text(self) -> str:
        topic, name, before, after = self
        if topic is Topic.CODE and name == _TEXT:
            return "the program's code has changed"
        if topic is Topic.CODE and name == _COMMIT:
            return f"commit {str(before)[:9]} → {str(after)[:9]}"
        if topic is Topic.LIBRARY:
            return f"{name} {_library_change(str(before), str(after))}"
        label = {Topic.MODULE: f"module {name}", Topic.CODE: f"the program's {name}"}.get(topic, name)
        if after is None:
            return f"{label} is gone"
        if before is None:
            return f"{label} is new" + (f" ({_short(after)})" if after else "")
        if topic is Topic.VARIABLE and name in known.SEARCH_PATHS:
            return f"{name} {_list_change(before.split(':'), after.split(':'))}"
        return f"{label} {_short(before) or '(none)'} → {_short(after) or '(none)'}"


def _short(value: str) -> str:
    return text.shortened(value, _VALUE_WIDTH)


def _listed(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(_short, names[:_MOST_LISTED])) + rest


def _list_change(before: Sequence[str], after: Sequence[str]) -> str:
    gained, lost = [entry for entry in after if entry not in before], [entry for entry in before if entry not in after]
    parts = [f"{verb} {_listed(entries)}" for verb, entries in (("gained", gained), ("lost", lost)) if entries]
    return "has " + (" and ".join(parts) or "another order")


def _library_path(value: str) -> str:
    return value.rpartition(" (")[0]


def _library_change(before: str, after: str) -> str:
    old, new = _library_path(before), _library_path(after)
    if old == new:
        return f"has been replaced ({new})"
    return f"{old} → {os.path.basename(new) if os.path.dirname(old) == os.path.dirname(new) else new}"


def _values(run: Run, *, inside: bool) -> Values:
    """With `inside`, take the variables that the program had, and else those that mpilaunch was given."""
    setup, code = run.setup, run.setup.program
    changed = dict(setup.program_variables or {}) if inside else {}
    loaded_inside = changed.pop(known.MODULES_VARIABLE, None)
    modules = setup.modules if loaded_inside is None else filter(None, loaded_inside.split(":"))
    variables = {name: value for name, value in {**setup.variables, **changed}.items() if value is not None}
    is_settled = run.run.updated - run.run.started > _SETTLED_SECONDS
    single = {
        Topic.PROFILE: {"the profile": run.profile},
        Topic.INTERPRETER: {"Python": setup.python_version, "Python's directory": os.path.dirname(setup.interpreter)},
        Topic.LIBRARY: {name: f"{found.path} ({found.bytes} bytes)" for name, found in setup.libraries.items()},
        Topic.SIZE: {"the number of ranks": str(setup.size or "")},
        Topic.CODE: {_FILE: code.path, _COMMIT: code.commit, _TEXT: code.checksum},
        Topic.LAUNCHER: {"the launcher": setup.launcher},
        Topic.TRANSPORT: {"the transport": ", ".join(setup.transports) if is_settled else ""},
        Topic.SYSTEM: {"the GPU driver": setup.gpu_driver, "the kernel": setup.kernel, "mpilaunch": setup.mpilaunch},
    }
    values = {topic: {name: value for name, value in own.items() if value} for topic, own in single.items()}
    values[Topic.CODE][_ARGUMENTS] = " ".join(code.arguments)
    values[Topic.SETTING] = setup.settings
    values[Topic.MODULE] = dict(module.partition("/")[::2] for module in modules)
    values[Topic.VARIABLE] = {name: _comparable(name, value, run) for name, value in variables.items()}
    return values | ({Topic.PACKAGE: setup.packages} if setup.packages else {})


def _lasting(value: str, run: Run) -> str:
    """Return it without what is another in each run. A path often has the job's id in it, or a temporary name."""
    if "/" not in value:
        return value
    for job in filter(None, (run.run.allocation.partition(".")[0], run.run.element.partition("_")[0])):
        value = re.sub(rf"(?<!\d){re.escape(job)}(?!\d| bytes)", "JOBID", value)
    return known.TEMPORARY.sub("TEMPORARY", value)


def _comparable(name: str, value: str, run: Run) -> str:
    if name in known.DEVICE_LISTS and run.run.allocation and value:
        return text.plural(value.count(",") + 1, "device")
    if name in known.SEARCH_PATHS:  # loading a module twice, or a nested shell, repeats entries
        return ":".join(dict.fromkeys(value.split(":")))
    return value


class _Comparison:
    def __init__(self, old: Run, new: Run) -> None:
        inside = old.setup.program_variables is not None and new.setup.program_variables is not None
        self._old, self._new = _values(old, inside=inside), _values(new, inside=inside)
        self._runs = old, new
        self._is_whole = not (old.is_truncated or new.is_truncated)

    def _pair(self, topic: Topic, name: str) -> tuple[str | None, str | None] | None:
        """Return both values, or None if one is unknown."""
        if topic not in self._old or topic not in self._new:
            return None
        before, after = self._old[topic].get(name), self._new[topic].get(name)
        if before is None or after is None:
            return (before, after) if topic in _WHOLLY_KNOWN and self._is_whole else None
        return (before, after) if before == after else (_lasting(before, self._runs[0]), _lasting(after, self._runs[1]))

    def are_equal(self, topic: Topic, name: str) -> bool | None:
        pair = self._pair(topic, name)
        return pair and pair[0] == pair[1]

    def differences(self) -> Iterator[Difference]:
        for topic in Topic:
            for name in dict.fromkeys([*self._old.get(topic, ()), *self._new.get(topic, ())]):
                if (pair := self._pair(topic, name)) and pair[0] != pair[1]:
                    yield Difference(topic, name, *pair)


def between(old: Run, new: Run) -> list[Difference]:
    """Return all differences."""
    found = list(_Comparison(old, new).differences())
    if old.setup.program.key != new.setup.program.key:
        found.insert(0, Difference(Topic.CODE, "name", old.setup.program.name, new.setup.program.name))
    if nodes_of(old.setup) and nodes_of(new.setup) and nodes_of(old.setup) != nodes_of(new.setup):
        found.append(Difference(Topic.NODE, "the nodes", ",".join(old.setup.nodes), ",".join(new.setup.nodes)))
    return found


def nodes_of(setup: Setup) -> set[str]:
    with suppress(ValueError):
        hosts = [host for part in setup.nodes for host in (host_lists.expand(part) if "[" in part else part.split(","))]
        return set(map(text.short_host, hosts))
    return set()


class _Told(NamedTuple):
    """A difference in words. The most telling sorts first."""

    is_unnamed: bool  # the failure does not point at it
    is_remote: bool  # it is unlikely to matter, as a package that the job was not seen to load
    is_off_topic: bool  # a hang is about communication, and this is not
    order: int
    text: str
    is_own: bool = False  # it is a change to the user's code or its arguments


def since_success(run: Run, successes: Sequence[Run]) -> Finding | None:
    """Return what is worth telling of a run that has failed or hangs. The newest success comes first."""
    last = successes[0]
    told = sorted([*_ranked(run, _unusual(run, successes), last), *_new_nodes(run, successes)])
    if not told or (_is_own_error(run) and all(item.is_own for item in told)):
        return None
    message = f"{last_success(last)}; since then: {'; '.join(item.text for item in told[:_MOST_TOLD])}"
    more = f"; and {len(told) - _MOST_TOLD} more" if told[_MOST_TOLD:] else ""
    fix = f"a difference need not be the cause; to see all: mpilaunch explain --job {run.job} --against {last.job}"
    return finding(RULE, Severity.WARNING, message + more, fix=fix)


def last_success(run: Run) -> str:
    day = time.localtime(run.run.started)
    where = f", at least on {run.run.host}" if is_one_nodes_success(run) else ""
    return f"it last succeeded on {day.tm_mday} {time.strftime('%b', day)} (job {run.name}{where})"


def is_one_nodes_success(run: Run) -> bool:
    """Inside the ranks, the agent that keeps the entry learns only of its own node's statuses."""
    return run.outcome is RunResult.SUCCEEDED and run.position == Position.RANK and len(nodes_of(run.setup)) > 1


def _unusual(run: Run, successes: Sequence[Run]) -> list[Difference]:
    """Return the differences from the last success, without those that successes have had too."""
    with_each = [_Comparison(success, run) for success in successes]
    last_two = _Comparison(successes[1], successes[0]) if successes[1:] else None

    def is_usual(topic: Topic, name: str) -> bool:
        is_varied = topic in _VARIED_ON_PURPOSE or (topic, name) == (Topic.CODE, _ARGUMENTS)
        if is_varied and last_two and last_two.are_equal(topic, name) is False:
            return True
        return any(comparison.are_equal(topic, name) for comparison in with_each)

    return [found for found in with_each[0].differences() if not is_usual(found.topic, found.name)]


def _blamed(run: Run) -> Blamed | None:
    return run.culprit or run.first_failure


def _is_own_error(run: Run) -> bool:
    """Return whether the program has ended itself, with an exception or a status, and has neither crashed nor hung."""
    status = blamed.status if (blamed := _blamed(run)) else run.status
    return run.outcome is RunResult.FAILED and (status or 0) <= SIGNAL_BASE


def _failure_words(run: Run) -> str:
    findings = [found for found in run.findings if found.rule != RULE and found.severity is not Severity.INFO]
    parts = [line for found in findings for line in (found.message, *found.evidence[:_MOST_TOLD])]
    parts += [blamed.cause or "" for blamed in (run.culprit, run.first_failure) if blamed]
    return "\n".join(parts).replace("_", "-").lower()


def _ranked(run: Run, differences: Sequence[Difference], last: Run) -> Iterator[_Told]:
    words, loaded = _failure_words(run), {*run.setup.loaded_packages, *last.setup.loaded_packages}
    is_hang = run.outcome in (RunResult.HUNG, RunResult.UNFINISHED)
    for (topic, name, before, _), phrase in _phrases(differences).items():
        subject = os.path.basename(name).removeprefix("mca.").replace("_", "-").lower()
        is_named = (
            topic in (*_WHOLLY_KNOWN, Topic.LIBRARY)
            and name != "PATH"
            and len(subject) >= _SHORTEST_NAME
            and bool(re.search(rf"(?<![a-z\d-]){re.escape(subject)}(?![a-z\d-])", words))
        )
        is_unloaded = topic is Topic.PACKAGE and name not in loaded
        is_bystander = topic is Topic.SETTING and name.startswith(known.BYSTANDING_KEYS)
        if is_bystander or (is_unloaded and before is None and not is_named):
            continue
        is_search_path = topic is Topic.VARIABLE and name in known.SEARCH_PATHS
        is_remote = is_unloaded or is_search_path or topic is Topic.SYSTEM
        is_of_communication = name.startswith((*known.COMMUNICATION, "mca.")) or (
            topic in (Topic.MODULE, Topic.PACKAGE, Topic.LIBRARY) and bool(known.COMMUNICATION_SOFTWARE.search(name))
        )
        is_off_topic = is_hang and not (is_of_communication or topic in (Topic.PROFILE, Topic.TRANSPORT))
        is_own = topic is Topic.CODE and name != _FILE
        yield _Told(not is_named, is_remote, is_off_topic, list(Topic).index(topic), phrase, is_own)


def _phrases(differences: Sequence[Difference]) -> Mapping[Difference, str]:
    """Put each into words, without those that only repeat another."""
    keys = {(found.topic, found.name) for found in differences}
    has_other_packages = any(topic in (Topic.PACKAGE, Topic.INTERPRETER) for topic, _ in keys)
    phrases: dict[Difference, str] = {}
    moves: dict[tuple[str, ...], list[Difference]] = {}
    for found in differences:
        if found.topic is Topic.LIBRARY:
            directories = tuple(os.path.dirname(_library_path(str(value))) for value in (found.before, found.after))
            if not ("/" in found.name and has_other_packages):
                moves.setdefault(directories, []).append(found)
        elif (found.topic, found.name) != (Topic.CODE, _TEXT) or (Topic.CODE, _COMMIT) not in keys:
            phrases[found] = found.text
    for moved in moves.values():
        first = min(moved, key=lambda found: not known.COMMUNICATION_SOFTWARE.search(found.name))
        phrases[first] = first.text + (f", with {len(moved) - 1} more in that directory" if moved[1:] else "")
    return phrases


def _new_nodes(run: Run, successes: Sequence[Run]) -> Iterator[_Told]:
    """On a large cluster every run has new nodes. Then only the culprit's is told of, and not for its own error."""
    earlier = [nodes_of(success.setup) for success in successes]
    new = sorted(nodes_of(run.setup).difference(*earlier))
    if not (new and all(earlier)) or any(success.is_truncated for success in successes):
        return
    do_vary, blamed = any(nodes != earlier[0] for nodes in earlier), _blamed(run)
    order = list(Topic).index(Topic.NODE)
    if blamed and text.short_host(blamed.host) in new and not (do_vary and _is_own_error(run)):
        # Where the nodes are always others, that says less than any other change.
        phrase = f"rank {blamed.rank} ran on {blamed.host}, which no successful run has used"
        yield _Told(is_unnamed=do_vary, is_remote=do_vary, is_off_topic=False, order=order, text=phrase)
    elif not do_vary:
        phrase = f"it had {_listed(new)}, which no successful run has used"
        yield _Told(is_unnamed=True, is_remote=False, is_off_topic=False, order=order, text=phrase)
