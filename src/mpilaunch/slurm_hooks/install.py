"""Installing and removing the hook scripts, without a moment at which the scheduler would drain the node."""

from __future__ import annotations

import glob
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

import mpilaunch
from mpilaunch.clean import node_daemon
from mpilaunch.errors import Error
from mpilaunch.integrations.machine import Machine
from mpilaunch.slurm_hooks import hook_script, protocol
from mpilaunch.system import commands, files

_DROP = "/bin/true"  # chaining this says that leaving a hook out is meant
_UNKNOWN = (
    "the scheduler cannot be asked whether it still runs the hooks, and a missing hook drains the node",
    "try again when its controller answers, or first stop its daemon on this node",
)


def install(directory: str, options: Sequence[str], chains: Mapping[str, list[str]], machine: Machine) -> list[str]:
    """Return what to put in the scheduler's configuration."""
    paths = {hook: os.path.join(directory, hook) for hook in protocol.KEYS}
    if any(char.isspace() or char in "#*?[" for char in directory):
        raise Error(
            f"{protocol.CONFIGURATION_NAME} cannot name '{directory}'; choose a path without spaces or wildcards"
        )
    left_out = {hook: why for hook, path in paths.items() if (why := _reason_to_leave_out(hook, path, machine))}
    for hook, path in paths.items():
        _check_chain(hook, path, chains[hook], list(paths.values()))
        if hook not in left_out:
            _check_nothing_stops(hook, path, chains[hook], machine)
    _check_install(directory)
    if "task-prolog" not in left_out and os.geteuid() == 0 and (closed := files.closed_to_others(directory)):
        raise Error(
            f"not every user can enter {closed}, and the tasks of those who cannot would fail without the task prolog",
            f"run `chmod o+x {shlex.quote(closed)}`, or choose another --dir",
        )
    earlier = next(filter(None, map(hook_script.read, paths.values())), None)
    umask = os.umask(0o022)
    try:
        os.makedirs(directory, exist_ok=True)
        for hook, path in paths.items():
            _replace(path, hook_script.text(hook, options, chains[hook], protocol.time_limit(hook, machine)))
    finally:
        os.umask(umask)
    lines = []
    if earlier and earlier.options != list(options):
        before, now = (shlex.join(sequence) or "none" for sequence in (earlier.options, options))
        lines += [f"# The hooks' options were: {before}", f"# From now on they are: {now}", ""]
    lines += [f"# In {protocol.CONFIGURATION_NAME}, in place of any lines with these keys:"]
    for hook, path in paths.items():
        if hook in left_out:
            lines.append(f"# Leave {protocol.KEYS[hook]} as it is: {left_out[hook]}.")
            continue
        beside = (
            [] if _DROP in chains[hook] else _not_covered(protocol.configured(hook, machine), [path, *chains[hook]])
        )
        lines += [f"{protocol.KEYS[hook]}={entry}" for entry in (*beside, path)]
    if not protocol.has_early_prolog(machine):
        lines += ["# For a private TMPDIR in jobs of several nodes; add it to any flags that you have:"]
        lines += [protocol.EARLY_PROLOG]
    return [*lines, "", *protocol.ADVICE]


def _reason_to_leave_out(hook: str, path: str, machine: Machine) -> str:
    """A site that runs the hook already has made its own decision."""
    is_configured = any(runs(entry, path) for entry in protocol.configured(hook, machine))
    return "" if is_configured else protocol.hazard(hook, machine)


def _replace(path: str, text: str) -> None:
    """The scheduler may run the script at any moment, and half of one would drain the node."""
    directory, name = os.path.split(path)
    new = os.path.join(directory, f".{name}.new")  # no pattern matches this name
    with suppress(FileNotFoundError):
        os.unlink(new)
    with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755), "wb") as file:
        file.write(os.fsencode(text))
    os.replace(new, path)


def _check_chain(hook: str, path: str, chain: list[str], own: list[str]) -> None:
    if os.path.lexists(path) and not hook_script.read(path):
        raise Error(f"{path} is not mpilaunch's; choose another --dir, and pass it as --chain-{hook}")
    for chained in chain:
        if any(hook_script.names(chained, own_path) for own_path in own):
            raise Error(f"--chain-{hook}: {chained} leads to mpilaunch's own hooks; it must be the site's own hook")
        is_pattern = hook_script.is_pattern(chained)
        if is_pattern and not glob.glob(os.path.dirname(chained)):
            raise Error(f"--chain-{hook}: there is no directory {os.path.dirname(chained)}")
        for program in glob.glob(chained) if is_pattern else [chained]:
            if not (os.path.isfile(program) and os.access(program, os.X_OK)):
                raise Error(f"--chain-{hook}: {program} must be the site's own executable hook")


def _not_covered(entries: list[str], running: list[str]) -> list[str]:
    """Those of these files and patterns that are not among the ones that will run."""
    return [
        entry
        for entry in dict.fromkeys(entries)
        if not any(path == entry or hook_script.names(path, entry) for path in running)
    ]


def _check_nothing_stops(hook: str, path: str, chain: list[str], machine: Machine) -> None:
    """No hook of the site's may stop running."""
    if _DROP in chain:
        return

    def advice(entries: list[str]) -> str:
        return "add " + " ".join(f"--chain-{hook} {shlex.quote(entry)}" for entry in entries)

    way_out = f"to drop it, add --chain-{hook} {_DROP}"
    before, configured = hook_script.read(path), protocol.configured(hook, machine)
    # One that has been given a line of its own, beside ours, goes on running.
    beside = configured if any(hook_script.names(entry, path) for entry in configured) else []
    if dropped := _not_covered(before.chained if before else [], [_DROP, *chain, *beside]):
        raise Error(f"{path} runs a hook of the site's, which would stop running; {advice(dropped)}", way_out)
    if displaced := _not_covered(configured, [*chain, *beside]):
        lines = " and ".join(f"{protocol.KEYS[hook]}={entry}" for entry in displaced)
        raise Error(
            f"{protocol.CONFIGURATION_NAME} has {lines}, which would stop running; {advice(displaced)}", way_out
        )


def _check_install(directory: str) -> None:
    check = [sys.executable, "-I", "-c", "import mpilaunch, yaml; print('importable')"]
    if "importable\n" not in (commands.output_of(check, {}, 60) or ""):
        raise Error(
            "the hooks cannot use PYTHONPATH or a user's packages; install mpilaunch into a virtual environment"
        )
    if os.geteuid() != 0:
        return
    for path in (directory, sys.executable, os.path.dirname(mpilaunch.__file__)):
        if weak := files.not_roots(path):
            raise Error(
                f"root will run what is in {path}, but others can change {weak}; use a place that only root can"
            )


def runs(entry: str, path: str) -> bool:
    """Whether a file or pattern in the configuration is that hook, or is a script of the site's that calls it."""
    scripts = glob.glob(entry) if hook_script.is_pattern(entry) else [entry]
    lines = [line.lstrip() for script in scripts for line in os.fsdecode(files.head(script, 2**16)).splitlines()]
    return hook_script.names(entry, path) or any(path in line and not line.startswith("#") for line in lines)


def uninstall(directory: str, machine: Machine) -> list[str]:
    """Return what to tell the administrator."""
    paths = {hook: os.path.join(directory, hook) for hook in protocol.KEYS}
    own = {hook: script for hook, path in paths.items() if (script := hook_script.read(path))}
    if not own:
        return [f"There are no hooks of mpilaunch's in {directory}."]
    chained = [
        f"{paths[hook]} also runs the site's {program}, which needs a {protocol.KEYS[hook]}= line of its own"
        for hook, script in own.items()
        for program in script.chained
        if program != _DROP and program not in protocol.configured(hook, machine)
    ]
    sources = (
        (protocol.configured, protocol.configuration(machine), f"take that out, and run `{protocol.RELOAD_COMMAND}`"),
        (protocol.in_effect, "the running scheduler", f"run `{protocol.RELOAD_COMMAND}`"),
    )
    for entries, source, remedy in sources:
        named = []
        for hook, key in protocol.KEYS.items():
            found = entries(hook, machine)
            if found is None:
                if node_daemon.pids():
                    raise Error(*_UNKNOWN)
                break
            named += [f"{key}={entry}" for entry in found if any(runs(entry, paths[hook_name]) for hook_name in own)]
        if named:
            refusal = f"{source} still has {' and '.join(named)}, and a missing hook drains the node"
            raise Error(refusal, *chained, f"first {remedy}")
    if jobs := protocol.jobs_with_own_hooks(node_daemon.older_parents(), machine):
        refusal = f"job {jobs[0]} may still run the epilog that it began with, and a missing hook drains the node"
        raise Error(refusal, "try again when the jobs that began before the reconfiguration have ended")
    for hook in own:
        os.unlink(paths[hook])
    with suppress(OSError):  # it may hold other files
        os.rmdir(directory)
    return [*(f"Removed {paths[hook]}." for hook in own), *chained]
