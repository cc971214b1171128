"""Flux, from its source and manual; only an imitation has been run. `flux run` has a file among the launchers.

A batch script and the shell of `flux alloc` run in a Flux instance of their own, and have none of a task's variables.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mpilaunch.integrations import host_lists
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.schedulers.base import JobQueue, Scheduler
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import Allocation
from mpilaunch.model.start import Slots
from mpilaunch.text import whole_number

_ENCLOSING_JOB = "FLUX_ENCLOSING_ID"
_OWN_JOB = "FLUX_JOB_ID"
_HOUSEKEEPING = "/etc/flux/system/housekeeping"


class Flux(Scheduler):
    name = "flux"
    job_variables = (_ENCLOSING_JOB, _OWN_JOB)  # a `flux run` in a batch script is to that job what a step is in Slurm
    node_count_variables = ("FLUX_JOB_NNODES",)
    host_variables = ("FLUX_URI", _ENCLOSING_JOB)  # all that a batch script has
    variable_prefixes = ("FLUX_",)
    tmpdir_variable = "FLUX_JOB_TMPDIR"
    # Options and aliases may stand before `submit`, `batch` or `alloc`, so anything but `flux run` counts.
    submit_commands = ("flux",)
    submit_hints = ("flux submit", "flux bulksubmit", "flux batch", "flux alloc")
    task_parent = "flux-shell"
    launcher = "flux"

    def slots(self, machine: Machine) -> tuple[Slots, ...]:
        """Only a batch script's instance is its own allocation. A task's may be the whole cluster."""
        if self.is_task(machine.environ) or _ENCLOSING_JOB not in machine.environ:
            return ()
        try:
            hosts = dict.fromkeys(host_lists.expand(_ask(machine, "getattr", "hostlist")))
        except ValueError:
            return ()
        counts = _ask(machine, "resource", "list", "--states=all", "--no-header", "--format={ncores}").split()
        cores = sum(whole_number(count) or 0 for count in counts) // max(len(hosts), 1)
        return tuple(Slots(host, cores, cores) for host in hosts)

    def is_on_this_node_alone(self, machine: Machine) -> bool:
        """Asking Flux would cost every launch two programs."""
        return False

    def is_task(self, environ: Mapping[str, str]) -> bool:
        return _OWN_JOB in environ

    def first_host(self, machine: Machine) -> str:
        found = _ask(machine, "hostlist", "--nth=0", "local") if self.is_task(machine.environ) else ""
        return found if len(found.split()) == 1 else ""

    def asked_hosts(self, machine: Machine) -> str:
        """Only an instance's owner may run commands on its nodes."""
        found = _ask(machine, "getattr", "hostlist") if _ENCLOSING_JOB in machine.environ else ""
        return found if len(found.split()) == 1 else ""

    def on_each_node(
        self, job: Allocation, nodes: int, words: Sequence[str], machine: Machine
    ) -> tuple[list[str], dict[str, str]]:
        """A job of its own would wait for the cores of the one that is to be asked about."""
        return ["flux", "exec", "--rank=all", "--noinput", "--dir=/", *words], dict(machine.environ)

    def skipped_epilog(self, machine: Machine) -> Finding | None:
        directory = f"{_HOUSEKEEPING}.d"
        ours = [name for name in machine.entries(directory) if "mpilaunch" in machine.text(f"{directory}/{name}")]
        single = machine.text(_HOUSEKEEPING) if machine.which(_HOUSEKEEPING) else ""
        if not (ours and single) or "mpilaunch" in single or "housekeeping.d" in single:
            return None
        message = f"Flux does not run {directory}/{ours[0]}, since {_HOUSEKEEPING} exists"
        fix = f"call it from {_HOUSEKEEPING}"
        return finding("epilog-skipped", Severity.WARNING, message, fix=fix)

    def placement(self, machine: Machine) -> JobQueue:
        """No variable names the queue. That of a job in an instance of its own is known to the instance above."""
        enclosing = machine.environ.get(_ENCLOSING_JOB)
        job = enclosing or self.job_id(machine.environ)
        if not job:
            return JobQueue()
        queue = _ask(machine, *(["--parent"] if enclosing else []), "jobs", "--no-header", "--format={queue}", job)
        return JobQueue(queue if len(queue.split()) == 1 else "")


def _ask(machine: Machine, *words: str) -> str:
    flux = machine.which("flux")
    return machine.output([flux, *words], depends_on=None).strip() if flux else ""
