"""All that can be said of a launch from its facts and its plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from resource import RLIM_INFINITY

from mpilaunch import units
from mpilaunch.checks import startup, values
from mpilaunch.injected.hook import sitecustomize as hook
from mpilaunch.integrations import launchers, mpi, schedulers
from mpilaunch.model.enums import Hint, MpiUse, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import Node
from mpilaunch.model.plan import Plan

_OWN_TROUBLE = "own-trouble"
_LAUNCHER_FILES = 24
_FILES_PER_RANK = 4  # a launcher's pipes and socket
_USUAL_FILES = 1024
_RDMA_BYTES = 2**30


def check(facts: Facts, plan: Plan) -> list[Finding]:
    found = [*stalled(facts.stalled), *plan.findings, *startup.check(facts, plan.environ)]
    if facts.trouble:
        trouble = own_trouble("inspect all of this launch, and goes on with what it knows", facts.trouble)
        found.append(trouble._replace(severity=Severity.ERROR) if facts.expect else trouble)
    if facts.node:
        found += check_node(facts, facts.node, plan)
    return found


def located(findings: Iterable[Finding], facts: Facts) -> list[Finding]:
    """Give them this host, and this rank."""
    ranks = (facts.rank.info.rank,) if facts.is_rank else ()
    return [
        finding if finding.hosts else finding._replace(hosts=(facts.host.name,), ranks=ranks)
        for finding in dict.fromkeys(findings)
    ]


def stalled(paths: Iterable[str]) -> list[Finding]:
    listed = ", ".join(paths)
    message = f"the file system of {listed} does not answer; mpilaunch does without it"
    return [finding("filesystem-stalled", Severity.WARNING, message)] if listed else []


def own_trouble(could_not: str, why: str) -> Finding:
    return finding(_OWN_TROUBLE, Severity.WARNING, f"mpilaunch could not {could_not}", why)


def check_node(facts: Facts, node: Node, plan: Plan) -> list[Finding]:
    environ, limits = facts.variables(plan.environ), plan.soft_limits(facts.host)
    return [
        *(finding for library in mpi.ALL for finding in library.check(facts, node)),
        *launchers.get(facts.command.launcher).check(facts, node, environ),
        *(misfit.finding for misfit in values.misfits(facts, node, environ)),
        *_network(facts, node, environ),
        *_limits(facts, node, limits),
        *_gpus(facts, node, environ),
        *(finding for scheduler in schedulers.ALL for finding in scheduler.check(facts._replace(node=node), environ)),
        *_shared_tmpdir(facts, environ),
        *_unguarded_ranks(facts, environ),
    ]


def _warning_if(condition: bool) -> Severity:
    return Severity.WARNING if condition else Severity.INFO


def _network(facts: Facts, node: Node, environ: Mapping[str, str]) -> Iterator[Finding]:
    launcher = launchers.get(facts.command.launcher)
    if not node.has_address and (facts.command.launcher or facts.uses_mpi):
        yield finding("no-network-interface", Severity.WARNING, "no network interface is up with an IPv4 address")
    if node.addresses is None or facts.command.unknown or launcher.is_given_address(facts.command, environ):
        return
    if not node.addresses:
        severity = _warning_if(launcher.needs_host_address(facts) or facts.spans_nodes)
        yield finding("hostname-unresolvable", severity, f"the host's name, {facts.host.name}, does not resolve")
    elif facts.spans_nodes and all(address.startswith(("127.", "::1")) for address in node.addresses):
        # Only Gloo is known to rely on that address.
        uses_gloo = not (launcher.is_mpirun or "GLOO_SOCKET_IFNAME" in environ or node.gpus)
        message = f"{facts.host.name} resolves only to {node.addresses[0]}, which other nodes cannot reach"
        yield finding("hostname-unresolvable", _warning_if(uses_gloo), message)


def _limits(facts: Facts, node: Node, limits: Mapping[str, int]) -> Iterator[Finding]:
    def fix(name: str, value: str) -> str:
        can_raise = facts.host.limits[name][1] != limits[name]
        return f"add --profile cpu-node, or --set limits.{name}={value}" if can_raise else ""

    files, locked = limits["nofile"], limits["memlock"]
    is_mpirun = launchers.get(facts.command.launcher).is_mpirun
    needed = _LAUNCHER_FILES + _FILES_PER_RANK * (facts.local_size or 0) if is_mpirun else 0
    if files != RLIM_INFINITY and (files < needed or files <= _USUAL_FILES):
        message = f"only {files} files may be open"
        yield finding("nofile-low", _warning_if(files < needed), message, fix=fix("nofile", "65536"))
    if node.has_rdma and locked != RLIM_INFINITY and locked < _RDMA_BYTES:
        is_spread = facts.spans_nodes or facts.local_size not in (None, facts.size)
        message = f"this node has RDMA devices, but only {units.format_size(locked)} of memory may be locked"
        yield finding("memlock-low", _warning_if(is_spread), message, fix=fix("memlock", "max"))


def _gpus(facts: Facts, node: Node, environ: Mapping[str, str]) -> Iterator[Finding]:
    if node.gpus is None or facts.gpu or Hint.SETS_VISIBLE_GPUS in facts.hints:
        return
    count, ranks = len(node.gpus), facts.local_size or 0
    named = environ.get(node.gpu_variable, "").split(",")
    if count == 0 and len(set(named)) < len(named):
        message = f"{node.gpu_variable}={','.join(named)} names a GPU twice, and the job will see none"
        yield finding("gpu-visibility", Severity.WARNING, message, fix="name each GPU once; ranks can share it anyway")
    # A job that sees no GPU may mean to use none, and a rank that sees one may have been given its own.
    is_deliberate = count == 0 or (count == 1 and facts.is_rank)
    if count < ranks and not is_deliberate:
        listed = f"{node.gpu_variable}={environ[node.gpu_variable]}" if node.gpu_variable in environ else ""
        yield finding("gpu-visibility", Severity.WARNING, f"{ranks} ranks on this node see only {count} GPUs", listed)


def _shared_tmpdir(facts: Facts, environ: Mapping[str, str]) -> Iterator[Finding]:
    tmpdir = facts.disks.get(environ.get("TMPDIR", ""))
    if tmpdir and tmpdir.shared:
        yield finding("tmpdir-on-nfs", Severity.INFO, f"TMPDIR, {tmpdir.path}, is on a shared file system")


def _unguarded_ranks(facts: Facts, environ: Mapping[str, str]) -> Iterator[Finding]:
    """`python -m mpi4py` aborts the job on an exception, as python.abort_on_exception does."""
    is_unguarded = any(
        program.python and program.use is MpiUse.CERTAIN and "mpi4py" not in program.program.argv
        for program in facts.programs
    )
    if is_unguarded and (facts.size or 0) > 1 and hook.ABORT not in environ.get(hook.VARIABLE, ""):
        message = "an uncaught exception in one rank would hang the others"
        yield finding("rank-exception-deadlock", Severity.INFO, message)
