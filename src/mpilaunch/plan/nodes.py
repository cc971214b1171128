"""Reaching the job's other nodes, where mpilaunch may be missing.

Exporting variables is not enough: some never arrive, and a path that does may not exist there. So
mpilaunch starts again on each node, in front of each rank or of the launcher's daemon, and judges that
node itself. This is the only code that rewrites a command line.
"""

from __future__ import annotations

import os

from mpilaunch.integrations import launchers, remote_start
from mpilaunch.integrations.launchers.base import Forwarding
from mpilaunch.integrations.syntax import occupied
from mpilaunch.masking import is_secret
from mpilaunch.model.enums import Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.machine import SHM
from mpilaunch.model.plan import Draft
from mpilaunch.model.profile import DEFAULT_ORIGIN, Profile
from mpilaunch.plan import frameworks, places
from mpilaunch.state import payload

_Edits = dict[tuple[int, int], list[str]]  # where words of the command line go, and what comes instead
_STAYING_KEYS = ("description", "extends", "version", "match.")
_FORWARDED_BY_LAUNCHER = ("mca.", "mpi.allow_root", "mpi.oversubscribe")  # to its daemons


def reach(plan: Draft, facts: Facts, profile: Profile) -> None:
    command, launcher = facts.command, launchers.get(facts.command.launcher)
    is_needed = command.is_remote or not facts.is_confined or sets_each_rank(profile)
    if not (is_needed and profile["nodes.wrap"] and (launcher.wraps_ranks or launcher.is_mpirun)):
        return
    if obstacle := _obstacle(facts):
        _not_reached(plan, obstacle)
        return
    edits: _Edits = {}
    has_profile = False
    if not facts.is_confined:
        word = _payload(Position.DAEMON, plan, facts, profile)
        forwarding = Forwarding(word, "starts mpilaunch on the other nodes", profile.origin("nodes.wrap"), [])
        has_profile = launcher.wrap_daemons(plan, facts, forwarding)
        spans = [occupied(option, command.options) for option in forwarding.dropped]
        edits = {(span.start, span.stop): [] for span in spans}
    if not has_profile or _needs_ranks(plan, facts, profile):
        edits |= _wrap_ranks(plan, facts, profile)
    for (start, stop), words in sorted(edits.items(), reverse=True):
        plan.argv[start:stop] = words


def sets_each_rank(profile: Profile) -> bool:
    """Whether the profile gives every rank variables of its own, so that ranks are wrapped even on this node."""
    return bool(profile["gpus.one_per_rank"] or profile["frameworks.env"])


def _obstacle(facts: Facts) -> str:
    if facts.command.unknown:
        return facts.command.programs[0].hidden
    if not launchers.of(facts).wraps_ranks:
        return f"mpilaunch cannot tell whose {facts.command.head.argv[0]} this is"
    if not facts.wrapper or not remote_start.is_plain(facts.wrapper + facts.injected):
        return "mpilaunch is not installed as a command under a path of plain characters"
    return ""


def _not_reached(plan: Draft, why: str) -> None:
    message = "the ranks on other nodes run as they would bare"
    plan.findings.append(finding("nodes-unwrapped", Severity.INFO, message, why))


def _needs_ranks(plan: Draft, facts: Facts, profile: Profile) -> bool:
    """What the launcher's own environment cannot give this node's ranks without giving it to all."""
    return bool(
        profile["tmpdir.mode"] == "private"
        or profile["cleanup.processes"] == "all"
        or profile["shm.dir"]
        or profile["threads.share"]
        or sets_each_rank(profile)
        or places.fault(facts.disks[SHM], profile["shm.min_free"])
        or len(os.fsencode(plan.environ.get("TMPDIR", ""))) > profile["tmpdir.max_length"]
    )


def _wrap_ranks(plan: Draft, facts: Facts, profile: Profile) -> _Edits:
    command, launcher = facts.command, launchers.of(facts)
    if obstacle := launcher.lookup_obstacle(command, plan.environ):
        _not_reached(plan, f"{obstacle} decides how the program is started")
        return {}
    # On this node and in our own environment, mpilaunch is known to work.
    is_proven = facts.stays_here and not command.option(*launcher.start_up_options.split())
    start = remote_start.unchecked if is_proven else remote_start.as_words
    words = start(facts.wrapper, _payload(Position.RANK, plan, facts, profile))
    edits: _Edits = {}
    for program in command.programs:
        if not program.argv or program.at in facts.unfound:
            # A launcher also looks in the working directory, and has its own words for a missing program.
            _not_reached(plan, "the program is not on PATH here; name it with a slash, as in ./app")
        elif any(words[0] in option.words for option in command.options):
            # Open MPI 5 takes the first word that equals the program's name for the program.
            _not_reached(plan, f"an option has the value {words[0]}")
        else:
            separator = ["--"] if command.argv[program.at - 1] == "--" else []
            options = launcher.options_for_wrapped(command, program, plan.environ)
            edits[program.at - len(separator), program.at] = [*options, *separator, *words]
    return edits


def _payload(role: Position, plan: Draft, facts: Facts, profile: Profile) -> str:
    def travels(key: str, value: object) -> bool:
        section, _, rest = key.partition(".")
        if section == "env" and "." in rest:
            name = rest.partition(".")[2]
            # Anyone on the node can read a command line. And if the user's own value won here, it must there.
            is_addition = rest.startswith(("prepend.", "append."))
            return not is_secret(name) and (is_addition or plan.environ.get(name) == value)
        return not key.startswith(_STAYING_KEYS + (_FORWARDED_BY_LAUNCHER if role is Position.DAEMON else ()))

    chosen = {key: each.value for key, each in profile.settings.items() if each.origin != DEFAULT_ORIGIN}
    settings = {key: value for key, value in chosen.items() if travels(key, value)}
    settings["verify.mode"] = "never"
    settings |= {f"env.default.{name}": value for name, value in frameworks.users_meeting(plan, facts, profile).items()}
    if role is Position.DAEMON:
        # A daemon may detach, which must not look like the job's end.
        settings["tmpdir.mode"] = "auto"
        settings["cleanup.processes"] = "none" if profile["cleanup.processes"] == "none" else "mpi"
        if facts.may_start_container:
            settings |= {"shm.dir": None, "shm.min_free": 0}
    # Under a scheduler's launcher this node may have no rank, and so cannot tell when the job falls silent.
    delegated = facts.delegated if facts.command.is_remote else None
    sent = payload.Payload(role, facts.global_job, os.path.basename(profile.name), settings, delegated)
    if role is Position.RANK:
        sent = sent._replace(rendezvous=facts.rendezvous, is_supervised=facts.stays_here and facts.is_watched)
    return payload.encode(sent)
