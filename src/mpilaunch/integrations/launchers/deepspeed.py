"""DeepSpeed's launcher, from its source."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.integrations.end_report import EndReport
from mpilaunch.integrations.launchers.base import Launcher, RankVariables
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.syntax import ARGPARSE, Syntax
from mpilaunch.model.enums import Reach
from mpilaunch.model.facts import Facts
from mpilaunch.model.program import Command
from mpilaunch.text import whole_number

# DeepSpeed 0.19 and 0.20.
DEEPSPEED = Syntax(
    switches="""h q bind-cores-to-rank elastic-training force-multi help module no-local-rank no-python no-ssh
        no-ssh-check quiet save-pid""",
    values="""H e i autotuning bind-core-list enable-each-rank-log exclude hostfile include launcher launcher-args
        log-level master-addr master-port max-elastic-nodes min-elastic-nodes node-rank num-accelerators num-gpus
        num-nodes ssh-port venv-script""",
    style=ARGPARSE,
)

_DEFAULT_HOSTFILE = "/job/hostfile"


class DeepSpeed(Launcher):
    name = title = "deepspeed"
    commands = ("deepspeed",)
    syntax = DEEPSPEED
    size_options = "num-gpus num-accelerators"  # on each node
    host_options = "H hostfile"
    runs_python = True
    starts_mpi = False
    may_start_mpirun = True  # with --launcher
    rank_variables = RankVariables("CROSS_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    kills_at_once = False
    ranks_lead_sessions = False
    ranks_share_stderr = True
    end_reports = (
        EndReport("return code = ", "exits", r"exits with return code = (?:-(?P<signal>\d+)|(?P<status>\d+))"),
    )

    def size(self, command: Command, environ: Mapping[str, str]) -> int | None:
        nodes = whole_number(command.value("num-nodes") or "1")
        return command.ranks * nodes if command.ranks and nodes else None

    def local_size(self, facts: Facts, environ: Mapping[str, str]) -> int | None:
        return facts.command.ranks

    def reach(self, facts: Facts, machine: Machine) -> Reach:
        command = facts.command
        has_hosts = command.option("H", "hostfile") or machine.exists(_DEFAULT_HOSTFILE)
        if has_hosts or command.value("num-nodes") not in ("", "1"):
            return Reach.OTHER_NODES
        return Reach.UNKNOWN if command.option("force-multi", "no-ssh", "elastic-training") else Reach.HERE
