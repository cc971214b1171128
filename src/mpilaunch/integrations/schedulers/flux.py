"""Flux, from its documentation; it has not been run. `flux run` has a file among the launchers.

A batch script and the shell of `flux alloc` run in a Flux instance of their own, and have none of a task's variables.
"""

from __future__ import annotations

from mpilaunch.integrations import host_lists
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.schedulers.base import Placement, Scheduler
from mpilaunch.model.start import Slots
from mpilaunch.text import whole_number

_ENCLOSING_JOB = "FLUX_ENCLOSING_ID"


class Flux(Scheduler):
    name = "flux"
    job_variables = ("FLUX_JOB_ID", _ENCLOSING_JOB)
    node_count_variables = ("FLUX_JOB_NNODES",)
    host_variables = ("FLUX_URI", _ENCLOSING_JOB)  # all that a batch script has
    variable_prefixes = ("FLUX_",)
    tmpdir_variable = "FLUX_JOB_TMPDIR"
    # Options and aliases may stand before `submit`, `batch` or `alloc`, so anything but `flux run` counts.
    submit_commands = ("flux",)
    submit_hints = ("flux submit", "flux bulksubmit", "flux batch", "flux alloc")

    def slots(self, machine: Machine) -> tuple[Slots, ...]:
        """Only a batch script's instance is its own allocation. A task's may be the whole cluster."""
        if "FLUX_JOB_ID" in machine.environ or _ENCLOSING_JOB not in machine.environ:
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

    def placement(self, machine: Machine) -> Placement:
        """No variable names the queue. That of a job in an instance of its own is known to the instance above."""
        enclosing = machine.environ.get(_ENCLOSING_JOB)
        job = enclosing or self.job_id(machine.environ)
        if not job:
            return Placement()
        queue = _ask(machine, *(["--parent"] if enclosing else []), "jobs", "--no-header", "--format={queue}", job)
        return Placement(queue if len(queue.split()) == 1 else "")


def _ask(machine: Machine, *words: str) -> str:
    flux = machine.which("flux")
    return machine.output([flux, *words], depends_on=None).strip() if flux else ""
