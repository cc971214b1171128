"""PyTorch's torchrun."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from mpilaunch.integrations.end_report import EndReport
from mpilaunch.integrations.launchers.base import Launcher, RankVariables
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.syntax import ARGPARSE, Syntax
from mpilaunch.model.enums import Hint, Reach, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import Node, Port
from mpilaunch.model.plan import Draft
from mpilaunch.model.program import Command, Program
from mpilaunch.model.start import Layout, Order, Policy
from mpilaunch.text import whole_number

# PyTorch 2.13 and 2.14. Only torch.distributed.launch has use-env.
TORCHRUN = Syntax(
    switches="h m help module no-python run-path standalone use-env virtual-local-rank",
    values="""r t duplicate-stderr-filters duplicate-stdout-filters event-log-handler local-addr local-ranks-filter
        log-dir log-line-prefix-template logs-specs master-addr master-port max-restarts monitor-interval nnodes
        node-rank nproc-per-node numa-binding print-completion rdzv-backend rdzv-conf rdzv-endpoint rdzv-id redirects
        role shutdown-timeout signals-to-handle start-method tee""",
    style=ARGPARSE,
)

_DEFAULT_PORT = 29500
_MACRO = re.compile(r"\$(?:\$|\{?local_rank)")
_END_REPORTS = (
    EndReport(
        "(exitcode: ",
        "exitcode",
        r"failed \(exitcode: (?:-(?P<signal>\d+)|(?P<status>\d+))\) local_rank: (?P<rank>\d+)",
    ),
    EndReport(
        "Root Cause",
        "cause",
        r"Root Cause \(first observed failure\)",
        fields=(
            r"^\s*host +: (?P<host>\S+)",
            r"^\s*rank +: (?P<rank>\d+)",
            r"^\s*exitcode +: (?:-(?P<signal>\d+)|(?P<status>\d+))",
        ),
        is_root=True,
    ),
)


def _variable(option: str) -> str:
    return "PET_" + option.upper().replace("-", "_")


def _setting(name: str, command: Command, environ: Mapping[str, str]) -> str:
    """Every option can also be given as a variable. A switch that is on reads as "1"."""
    option = command.option(name)
    if option:
        return "".join(option.values) or "1"
    return environ.get(_variable(name), "")


def _is_on(name: str, command: Command, environ: Mapping[str, str]) -> bool:
    return _setting(name, command, environ) not in ("", "0")


def _literal(argument: str) -> str:
    """It expands ${local_rank} and $$ in a program's arguments, which no other launcher does."""
    return argument.replace("$", "$$") if _MACRO.search(argument) else argument


class Torchrun(Launcher):
    name = title = "torchrun"
    kills_at_once = False
    commands = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
    syntax = TORCHRUN
    runs_python = True
    starts_mpi = False
    hint_words: Mapping[Hint, tuple[str, ...]] = {Hint.NAMES_RENDEZVOUS_PORT: (str(_DEFAULT_PORT),)}

    rank_variables = RankVariables("LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    proof_variable = "TORCHELASTIC_RUN_ID"
    job_variables = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")
    rank_parents = process_names = ("torchrun", "pt_elastic")  # the next run may have the same variables
    ranks_share_stderr = True
    restart_settings = r"TORCHELASTIC_MAX_RESTARTS=0*[1-9]"
    end_reports = _END_REPORTS

    def can_start(self, layout: Layout) -> bool:
        return layout.is_here

    def options_for(self, order: Order) -> list[str]:
        """--standalone takes a free port, but would overrule the user's."""
        theirs = {"--master-addr": order.environ.get("MASTER_ADDR"), "--master-port": order.environ.get("MASTER_PORT")}
        meeting = [f"{option}={value}" for option, value in theirs.items() if value]
        return [*(meeting if theirs["--master-port"] else ["--standalone"]), f"--nproc-per-node={order.layout.ranks}"]

    def program_words(self, argv: Sequence[str]) -> list[str]:
        """Without `--`, it would reject the program's own --n or --log as an ambiguous option of its own."""
        separator = ["--"] if any(word.startswith("-") for word in argv) else []
        return ["--no-python", *separator, argv[0], *map(_literal, argv[1:])]

    def binding(self, facts: Facts, environ: Mapping[str, str]) -> Policy:
        return Policy(unknown="--numa-binding" if _setting("numa-binding", facts.command, environ) else "")

    def python_words(self, command: Command, program: Program, environ: Mapping[str, str]) -> tuple[str, ...] | None:
        if _is_on("no-python", command, environ):
            return None
        return ("-m", *program.argv) if command.option("m") or _is_on("module", command, environ) else program.argv

    def starts_ranks_as_children(self, command: Command, environ: Mapping[str, str]) -> bool:
        # With --run-path a rank may be a fork, and PYTHON_EXEC may name a script.
        return not _is_on("run-path", command, environ) and "PYTHON_EXEC" not in environ

    def size(self, command: Command, environ: Mapping[str, str]) -> int | None:
        per_node = whole_number(_setting("nproc-per-node", command, environ))
        nodes = whole_number(_setting("nnodes", command, environ) or "1")
        return per_node * nodes if per_node and nodes else None

    def local_size(self, facts: Facts, environ: Mapping[str, str]) -> int | None:
        return whole_number(_setting("nproc-per-node", facts.command, environ))

    def reach(self, facts: Facts, machine: Machine) -> Reach:
        if _setting("nnodes", facts.command, machine.environ) not in ("", "1", "1:1"):
            return Reach.OTHER_NODES
        known = set(map(_variable, f"{self.syntax.switches} {self.syntax.values}".split()))
        is_unknown = any(name.startswith("PET_") and name not in known for name in machine.environ)
        return Reach.UNKNOWN if is_unknown else Reach.HERE

    def needs_host_address(self, facts: Facts) -> bool:
        return True

    def is_given_address(self, command: Command, environ: Mapping[str, str]) -> bool:
        return bool(_setting("local-addr", command, environ))

    def inspect_node(self, facts: Facts, node: Node, machine: Machine) -> Node:
        """Look at the rendezvous port, if this node will listen on it."""

        def setting(name: str) -> str:
            return _setting(name, facts.command, machine.environ)

        is_static = setting("rdzv-backend") in ("", "static") and not setting("rdzv-endpoint")
        listens = is_static and setting("standalone") in ("", "0") and setting("node-rank") in ("", "0")
        number = whole_number(setting("master-port")) or _DEFAULT_PORT
        if facts.command.unknown or not listens or machine.free_port(number) is not None:
            return node
        is_fixed = bool(setting("master-port")) or not facts.is_confined
        return node._replace(port=Port(number, is_fixed, machine.listener(number), machine.free_port() or 0))

    def repair(self, plan: Draft, facts: Facts) -> None:
        node = facts.node
        if facts.is_rank or not node or not facts.stays_here or facts.may_submit:
            return
        if node.addresses == () and not self.is_given_address(facts.command, plan.environ):
            reason = "the host's name does not resolve"
            plan.default("PET_LOCAL_ADDR", "127.0.0.1", reason, "hostname-unresolvable", local=True)
        # The port moves only when it is taken, and not if the program has the usual one written into it.
        if node.port and not node.port.chosen and node.port.spare and Hint.NAMES_RENDEZVOUS_PORT not in facts.hints:
            reason = f"port {node.port.number} is in use"
            plan.set("PET_MASTER_PORT", str(node.port.spare), reason, "master-port-in-use", local=True)

    def check(self, facts: Facts, node: Node, environ: Mapping[str, str]) -> Iterator[Finding]:
        if node.port and node.port.chosen:
            holder = node.port.holder or "another user's process"
            fix = f"give torchrun --master-port {node.port.spare} on every node"
            yield finding(
                "master-port-in-use", Severity.WARNING, f"port {node.port.number} is held by {holder}", fix=fix
            )
        if node.under_nohup:
            message = "torchrun overrides nohup, and ends when this terminal closes"
            yield finding("sighup-despite-nohup", Severity.WARNING, message)
