"""Reaching the job's other nodes, where mpilaunch may be missing.

Exporting variables is not enough: some never arrive, and a path that does may not exist there. So
mpilaunch starts again on each node, in front of each rank or of the launcher's daemon, and judges that
node itself. This is the only code that rewrites a command line.

Other users can read command lines, so the profile's variables travel only by the launcher's own means: as variables
that it forwards, and as the settings themselves in the carrier, for a rank that has mpilaunch in front of it.
"""

from __future__ import annotations

import os
from typing import Any

from mpilaunch import masking
from mpilaunch.integrations import launchers, remote_start
from mpilaunch.integrations.launchers.base import Edits, Forwarding
from mpilaunch.integrations.syntax import occupied
from mpilaunch.model.enums import Position, Recovery, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.machine import SHM
from mpilaunch.model.plan import Draft
from mpilaunch.model.request import DEFAULT_ORIGIN, Profile
from mpilaunch.plan import frameworks, own_defaults, payload, places, python

_STAYING_KEYS = ("description", "extends", "version", "match.", "launcher.")
_FORWARDED_BY_LAUNCHER = ("mpi.allow_root", "mpi.oversubscribe")  # to its daemons
_VALUES, _ADDITIONS = ("env.set.", "env.default."), ("env.prepend.", "env.append.")
_PRIVATE_KEYS = (*_VALUES, *_ADDITIONS, "mca.")


def reach(plan: Draft, facts: Facts, profile: Profile) -> None:
    command, launcher = facts.command, launchers.get(facts.command.launcher)
    is_needed = command.is_remote or not facts.is_confined or sets_each_rank(profile)
    if not (is_needed and profile["nodes.wrap"] and (launcher.wraps_ranks or launcher.is_mpirun)):
        return
    if obstacle := _obstacle(facts):
        _not_reached(plan, obstacle)
        return
    edits: list[Edits] = []
    private, has_profile = _private_settings(plan, profile), False
    if not facts.is_confined:
        word = _payload(Position.DAEMON, plan, facts, profile)
        forwarding = Forwarding(word, "starts mpilaunch on the other nodes", profile.origin("nodes.wrap"), [])
        has_profile = launcher.wrap_daemons(plan, facts, forwarding)
        spans = [occupied(option, command.options) for option in forwarding.dropped]
        withheld = _withhold_published_secrets(plan, facts, profile)
        forwarded, is_whole = _forward_variables(plan, facts, private)
        edits += [{(span.start, span.stop): [] for span in spans}, forwarded]
        has_profile &= is_whole and not withheld
    if not has_profile or _needs_ranks(plan, facts, profile):
        wrapping = _wrap_ranks(plan, facts, profile, launcher.carrier if private else "")
        if wrapping and private:
            reason = "takes the profile's variables to the ranks"
            plan.set(launcher.carrier, payload.for_carrier(private), reason, profile.origin("nodes.wrap"))
            edits.append(launcher.admit_carrier(command, plan.environ))
        edits.append(wrapping)
    # From the end, so that the places stay right. Of two insertions at one place, the earlier ends up in front.
    ordered = sorted((edit for some in edits for edit in some.items()), key=lambda edit: edit[0])
    for (start, stop), words in reversed(ordered):
        plan.argv[start:stop] = words


def _private_settings(plan: Draft, profile: Profile) -> dict[str, Any]:
    """The settings that hold a variable's or a parameter's value. If the user's own has won here, it must there."""
    chosen = {key: setting.value for key, setting in profile.settings.items() if key.startswith(_PRIVATE_KEYS)}
    return {
        key: value
        for key, value in chosen.items()
        if not key.startswith(_VALUES) or plan.environ.get(_variable(key)) == value
    }


def _variable(key: str) -> str:
    return key.split(".", 2)[2]


def _withhold_published_secrets(plan: Draft, facts: Facts, profile: Profile) -> bool:
    """Keep from the launcher the profile's secrets that it would publish. Return whether there are any.

    Other parameters stay: its daemons need them, and a job can hang if only some of its ranks have them.
    """
    prefixes = launchers.of(facts).published_prefixes
    changes = [change for change in plan.changes.values() if change.name.startswith(prefixes) and not change.local]
    secret = [change for change in changes if change.value and masking.holds_secret(change.name, change.value)]
    for change in secret:
        plan.set(change.name, change.previous, "the launcher would publish it", profile.origin("nodes.wrap"))
    return bool(secret)


def _forward_variables(plan: Draft, facts: Facts, private: dict[str, Any]) -> tuple[Edits, bool]:
    """Also return whether that gives the ranks all. Each node must extend its own lists, and judge a TMPDIR."""
    keys = [key for key in private if key.startswith("env.")]
    names = list(dict.fromkeys(map(_variable, keys)))
    lists = [_variable(key) for key in keys if key.startswith(_ADDITIONS)]
    plain = [name for name in names if name in plan.environ and name not in (*lists, *places.CHOOSERS)]
    edits, forwarded = launchers.of(facts).forward_by_name(plan, facts, plain)
    return edits, len(forwarded) == len(names)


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
        or own_defaults.must_spare_tmp(facts)  # a daemon does not read the scripts, and would hand out /tmp
        or places.fault(facts.disks[SHM], profile["shm.min_free"])
        or len(os.fsencode(plan.environ.get("TMPDIR", ""))) > profile["tmpdir.max_length"]
    )


def _wrap_ranks(plan: Draft, facts: Facts, profile: Profile, carrier: str) -> Edits:
    command, launcher = facts.command, launchers.of(facts)
    if obstacle := launcher.lookup_obstacle(command, plan.environ):
        _not_reached(plan, f"{obstacle} decides how the program is started")
        return {}
    # On this node and in our own environment, mpilaunch is known to work.
    is_proven = facts.stays_here and not command.option(*launcher.start_up_options.split())
    start = remote_start.unchecked if is_proven else remote_start.as_words
    words = start(facts.python, facts.wrapper, _payload(Position.RANK, plan, facts, profile, carrier))
    edits: Edits = {}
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


def _payload(role: Position, plan: Draft, facts: Facts, profile: Profile, carrier: str = "") -> str:
    staying = (*_STAYING_KEYS, *_PRIVATE_KEYS, *(_FORWARDED_BY_LAUNCHER if role is Position.DAEMON else ()))
    chosen = {key: setting.value for key, setting in profile.settings.items() if setting.origin != DEFAULT_ORIGIN}
    settings = {key: value for key, value in chosen.items() if not key.startswith(staying)}
    settings["verify.mode"] = "never"
    own = {_variable(key) for key in _private_settings(plan, profile) if key.startswith("env.")}
    meeting = frameworks.users_meeting(plan, facts, profile)
    settings |= {f"env.default.{name}": value for name, value in meeting.items() if name not in own}
    if carrier:  # the job is not to see it
        settings["env.unset"] = [*profile["env.unset"], carrier]
    recovery = launchers.of(facts).recovery(facts.command.argv[: facts.command.programs[0].at], {})
    if facts.command.is_remote and recovery is not Recovery.NONE and profile["watch.rank_failure"] == "end":
        settings["watch.rank_failure"] = "warn"  # the ranks' agents judge the job, and cannot see these options
    if role is Position.DAEMON:
        # A daemon may detach, which must not look like the job's end.
        settings["tmpdir.mode"] = "auto"
        settings["cleanup.processes"] = "none" if profile["cleanup.processes"] == "none" else "mpi"
        if not python.may_have_hook(facts):  # a daemon cannot tell what its ranks will run
            settings |= dict.fromkeys(python.KEYS, False)
        if facts.may_start_container:
            settings |= {"shm.dir": None, "shm.min_free": 0}
    # Under a scheduler's launcher this node may have no rank, and so cannot tell when the job falls silent.
    delegated = facts.delegated if facts.command.is_remote else None
    sent = payload.Payload(role, facts.global_job, os.path.basename(profile.name), settings, delegated, carrier=carrier)
    if role is Position.RANK:
        sent = sent._replace(rendezvous=facts.rendezvous, is_supervised=facts.stays_here and facts.is_watched)
    return payload.encode(sent)
