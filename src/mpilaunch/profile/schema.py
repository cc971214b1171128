"""The one definition of a profile's keys, used by the reader, `--set`, the JSON Schema and the docs' table."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from mpilaunch.integrations import frameworks, launchers, schedulers
from mpilaunch.model import catalogue, machine
from mpilaunch.model.request import DEFAULT_ORIGIN, Setting
from mpilaunch.profile import invisible, values
from mpilaunch.profile.values import BOOLEAN, DURATION, NUMBER, PATH, SIZE, TEXT, ValueKind, choice
from mpilaunch.text import suggestion

VERSION = 1
_MAX_KEY_LENGTH = 255
_MAX_ITEMS = 1000
RULE = choice(*catalogue.RULES, label="rule")
_SCALAR = {"type": ["string", "number", "boolean", "null"]}


class Key(NamedTuple):
    kind: ValueKind
    default: Any
    help: str
    names: ValueKind | None = None  # for a table such as `mca`, whose keys the user chooses


KEYS = {
    "version": Key(NUMBER, VERSION, "The profile format."),
    "description": Key(TEXT, "", "One line for people."),
    "extends": Key(
        TEXT._replace(max_length=values.MAX_PATH),
        None,
        "The profile to start from: a name, or a path relative to this file.",
    ),
    "match.hostname": Key(
        values.HOST_PATTERN.as_list(),
        None,
        "Be chosen on hosts with such a name; `*`, `?`, `[a-z]` and Slurm's ranges (`gpu[001-128]`) work.",
    ),
    "match.partition": Key(values.WORD.as_list(), None, "Be chosen in such a partition or queue."),
    "match.account": Key(values.WORD.as_list(), None, "Be chosen in a job of such an account."),
    "match.qos": Key(values.WORD.as_list(), None, "Be chosen in a Slurm job with such a QOS."),
    "match.feature": Key(values.WORD.as_list(), None, "Be chosen on a node to which slurm.conf gives such a feature."),
    "match.gpu": Key(BOOLEAN, None, "Be chosen where there is, or is not, an NVIDIA, AMD or Intel GPU."),
    "match.container": Key(BOOLEAN, None, "Be chosen inside, or outside, a container."),
    "tmpdir.mode": Key(
        choice("auto", "private"),
        "auto",
        "Where no TMPDIR is chosen: use a candidate, or make a directory in it.",
    ),
    "tmpdir.candidates": Key(
        PATH.as_list(),
        [
            *(f"${scheduler.tmpdir_variable}" for scheduler in schedulers.ALL if scheduler.tmpdir_variable),
            *machine.STATE_BASES,
        ],
        "Tried in order for TMPDIR.",
    ),
    "tmpdir.min_free": Key(SIZE, 2**20, "With less free space a directory counts as full."),
    "tmpdir.max_length": Key(NUMBER, 73, "A TMPDIR of more bytes is reached through a short link."),
    "tmpdir.keep": Key(
        choice("on-failure", "always", "never"), "on-failure", "When a private TMPDIR with files in it stays."
    ),
    "session_dir.candidates": Key(
        PATH.as_list(),
        ["/tmp", "/var/tmp", "/dev/shm"],
        "Tried in order for Open MPI's session directory. An empty list leaves the choice to Open MPI.",
    ),
    "session_dir.min_free": Key(SIZE, 16 * 2**20, "Free space that a session directory needs."),
    "shm.dir": Key(PATH, None, "Put MPI's shared-memory segments under this directory."),
    "shm.wanted": Key(SIZE, 0, "Warn a job that uses PyTorch or NCCL if /dev/shm has less free space."),
    "shm.min_free": Key(SIZE, 32 * 2**20, "With less free space in /dev/shm, segments go elsewhere."),
    "hwloc.exclude": Key(values.COMPONENT.as_list(), ["gl"], "hwloc components to switch off."),
    "mpi.allow_root": Key(BOOLEAN, False, "Let Open MPI's mpirun run as root."),
    "mpi.oversubscribe": Key(BOOLEAN, False, "Allow more Open MPI ranks than cores; ranks yield when idle."),
    "mpi.term_wait": Key(DURATION, None, "After TERM, the time that Open MPI's ranks have before mpirun hears of it."),
    "mpi.skip_absent": Key(BOOLEAN, True, "Keep MPI from probing for fabrics that a local job provably lacks."),
    "nodes.wrap": Key(BOOLEAN, True, "Start mpilaunch on the job's other nodes too."),
    "python.abort_on_exception": Key(BOOLEAN, False, "An uncaught exception in an mpi4py rank aborts the job."),
    "python.stacks": Key(BOOLEAN, True, "Put a hook into a Python rank, which tells of its fatal exception."),
    "threads.share": Key(BOOLEAN, False, "Set OMP_NUM_THREADS where ranks would oversubscribe; unbind threaded ranks."),
    "gpus.one_per_rank": Key(
        BOOLEAN, False, "Give each rank the nearest free GPU, as the device that it will ask for."
    ),
    "frameworks.env": Key(
        choice(*frameworks.NAMES, label="framework").as_list(),
        [],
        "Give each rank RANK, MASTER_ADDR and so on (`torch`), or JAX's coordinator (`jax`), under any launcher.",
    ),
    "launcher.command": Key(
        TEXT._replace(max_length=values.MAX_PATH), None, "The launcher that `-n` takes, in place of its own choice."
    ),
    "launcher.options": Key(TEXT.as_list(), [], "Further words that `-n` gives the launcher."),
    "launcher.auto": Key(
        choice("cores", "gpus"), "cores", "What `-n auto` counts, where no allocation gives a number of tasks."
    ),
    "mca": Key(TEXT, None, "Open MPI parameters, in the spelling of version 4 or 5.", values.PARAMETER),
    "env.set": Key(TEXT, None, "Variables that override the user's.", values.VARIABLE),
    "env.default": Key(TEXT, None, "Variables that apply only where unset.", values.VARIABLE),
    "env.prepend": Key(TEXT, None, "Entries to put at the front of lists such as PATH.", values.VARIABLE),
    "env.append": Key(TEXT, None, "Entries to put at the end of such lists.", values.VARIABLE),
    "env.unset": Key(values.VARIABLE.as_list(), [], "Variables to remove."),
    "env.leave": Key(
        values.VARIABLE.as_list(), [], "Variables to which mpilaunch gives no value of its own, such as TMPDIR."
    ),
    **{
        f"limits.{name}": Key(values.LIMIT, None, f"Raise the soft {name} limit, at most to the hard one.")
        for name in machine.LIMITS
    },
    "verify.mode": Key(choice("auto", "always", "never"), "auto", "When MPI's start-up is tried before the job."),
    "verify.timeout": Key(DURATION, 20.0, "How long that trial may take."),
    "watch.silence": Key(
        DURATION,
        60.0,
        "After this long, a deadlock or a frozen rank is told of. The least is 1s, and 0 means never.",
    ),
    "watch.patience": Key(
        DURATION,
        None,
        "After this long, a rank is named that computes or sleeps while the others wait. "
        "By default it is five times watch.silence, and 0 means never.",
    ),
    "watch.stuck": Key(choice("warn", "end", "off"), "warn", "What a frozen rank leads to, if others wait for it."),
    "watch.deadlock": Key(choice("warn", "end", "off"), "warn", "What a deadlock leads to."),
    "watch.rank_failure": Key(
        choice("warn", "end", "off"), "warn", "What a failed rank leads to, if others wait for it."
    ),
    "watch.any_tracer": Key(
        BOOLEAN, False, "Under Yama's mode 1, let all of the user's processes read a Python rank, as Open MPI does."
    ),
    "commands.launchers": Key(
        choice(*launchers.COMMANDS, label="launcher"),
        None,
        "More launchers, each with the known one whose options it takes.",
        TEXT,
    ),
    "commands.prefixes": Key(
        values.WORD.as_list(), None, "More command prefixes, each with its options that take a value.", TEXT
    ),
    "commands.containers": Key(values.WORD.as_list(), [], "More container runtimes."),
    "cleanup.processes": Key(
        choice("mpi", "all", "none"),
        "mpi",
        "Which of the job's processes are ended when its command has ended.",
    ),
    "cleanup.grace": Key(DURATION, 5.0, "The time between TERM and KILL."),
    "cleanup.older_than": Key(DURATION, 600.0, "`clean` keeps younger remains of unwrapped jobs."),
    "cleanup.keep_failed": Key(DURATION, 7 * 86400.0, "`clean` keeps a failed job's private TMPDIR this long."),
    "cleanup.held_segments": Key(
        values.FILE_PATTERN.as_list(),
        [],
        "More /dev/shm names (with `*` and `?`) of files that their creator always keeps open or mapped.",
    ),
    "cleanup.owned_segments": Key(
        values.OWNED_PATTERN.as_list(), [], "More /dev/shm names, with `{pid}` where the owner's pid stands."
    ),
    "history.dir": Key(
        PATH,
        None,
        "Where each run leaves its entry. By default `$XDG_STATE_HOME/mpilaunch` or `~/.local/state/mpilaunch`.",
    ),
    "history.keep": Key(NUMBER, 200, "How many runs the history keeps; 0 switches it off."),
    "rules": Key(choice("error", "warning", "info", "off"), None, "A severity for each rule id.", RULE),
}
SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key} | {k for k, key in KEYS.items() if key.names}
DEFAULTS = {name: Setting(key.default, DEFAULT_ORIGIN) for name, key in KEYS.items() if not key.names}


def convert(dotted: str, typed: str | list[str]) -> Any:
    """The value of one key, or a ValueError that says what is wrong."""
    kind = kind_of(dotted)
    if "\0" in dotted + "".join(typed):
        raise ValueError(f"{dotted}: a NUL byte cannot be passed to a program")
    if isinstance(typed, list) and not kind.many:
        raise ValueError(f"{dotted}: takes one value ({kind.label}), not a list")
    if isinstance(typed, str):
        typed = _split(typed) if kind.many else [typed]
    if len(typed) > _MAX_ITEMS:
        raise ValueError(f"{dotted}: a list may have at most {_MAX_ITEMS} entries")
    if any(len(item) > kind.max_length for item in typed):
        raise ValueError(f"{dotted}: a value may have at most {kind.max_length} characters")
    try:
        parsed = [kind.parse(item) for item in typed]
    except ValueError as error:
        raise ValueError(f"{dotted}: {error}") from None
    return parsed if kind.many else parsed[0]


def canonical(dotted: str) -> str:
    """The key as the rest of mpilaunch spells it. A rule's id may be typed in any case."""
    return dotted.lower() if dotted.startswith("rules.") else dotted


def show(dotted: str, value: Any) -> str:
    """A value as a person would type it."""
    kind = kind_of(dotted)
    return "" if value is None else ", ".join(map(kind.show, value if kind.many else [value]))


def _split(text: str) -> list[str]:
    inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    items = re.findall(r"(?:\[[0-9,-]*\]|[^,])+", inner)  # a range of hosts has commas of its own
    return [item.strip() for item in items if item.strip()]


def kind_of(dotted: str) -> ValueKind:
    if len(dotted) > _MAX_KEY_LENGTH:
        raise ValueError(f"a key may have at most {_MAX_KEY_LENGTH} characters")
    if char := invisible.first(dotted):
        raise ValueError(f"the key '{dotted}' has {invisible.advice(char)}")
    if dotted in SECTIONS:
        example = next((key for key in KEYS if key.startswith(dotted + ".")), dotted + ".NAME")
        raise ValueError(f"'{dotted}' holds keys such as {example}, not a value")
    if dotted in KEYS:
        return KEYS[dotted].kind
    for table, key in KEYS.items():
        if key.names and dotted.startswith(table + "."):
            try:
                key.names.parse(dotted[len(table) + 1 :])
            except ValueError as error:
                raise ValueError(f"{table}: {error}") from None
            return key.kind
    raise ValueError(_unknown(dotted))


def _unknown(dotted: str) -> str:
    # A key in the wrong section is a likelier slip than a wholly new spelling.
    section, _, last = dotted.rpartition(".")
    if section in ("", "env") and last.isupper():
        other = f" or '{dotted.lower()}'" if dotted.lower() in (*KEYS, *SECTIONS) else ""
        return f"unknown key '{dotted}'; did you mean 'env.set.{last}'{other}?"
    moved = [key for key in KEYS if key.rpartition(".")[2] == last.lower()]
    hint = suggestion(dotted.lower(), [*KEYS, *SECTIONS]) or (f"; did you mean '{moved[0]}'?" if moved else "")
    return f"unknown key '{dotted}'{hint or '; `mpilaunch profile show` lists the keys'}"


def json_schema() -> dict[str, Any]:
    root: dict[str, Any] = _section() | {"patternProperties": {"^x-": {}}}
    for dotted, key in KEYS.items():
        *sections, name = dotted.split(".")
        described = _value(key.kind)
        if key.names:
            described = {**_section(), "additionalProperties": described, "propertyNames": key.names.json or {}}
        elif key.default is not None:
            described["default"] = key.default
        parent = root["properties"].setdefault(sections[0], _section()) if sections else root
        # The reader takes `tmpdir.mode: auto` as well as the nested form.
        parent["properties"][name] = root["properties"][dotted] = {**described, "description": key.help}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "mpilaunch profile", **root}


def _section() -> dict[str, Any]:
    return {"type": ["object", "null"], "properties": {}, "additionalProperties": False}


def _value(kind: ValueKind) -> dict[str, Any]:
    """YAML 1.1 reads `off` as false and `64` as a number, so text is checked only where it is text."""
    one = {**_SCALAR, **(kind.json or {})}
    if "enum" in one:
        # The reader takes any case, but a schema has to list each spelling.
        words = [word for word in one["enum"] if isinstance(word, str) and word.islower()]
        one["enum"] = [*one["enum"], *map(str.capitalize, words), *map(str.upper, words)]
        one["enum"] = [*one["enum"], False, None] if "off" in one["enum"] else [*one["enum"], None]
    return {"anyOf": [{"type": "array", "items": one}, _SCALAR]} if kind.many else one
