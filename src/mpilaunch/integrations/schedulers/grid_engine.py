"""Grid Engine. It makes a TMPDIR for each job, and removes it."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.schedulers.base import JobQueue, Scheduler, summed
from mpilaunch.model.start import Slots


class GridEngine(Scheduler):
    name = "grid-engine"
    job_variables = ("JOB_ID",)
    index_variable = "SGE_TASK_ID"
    node_count_variables = ("NHOSTS",)
    host_variables = ("PE_HOSTFILE",)
    variable_prefixes = ("SGE_", "PE_HOSTFILE")
    queue_variable = "QUEUE"
    account_variable = "SGE_ACCOUNT"
    submit_commands = ("qsub", "qrsh", "qlogin", "qsh")
    submit_hints = ("qsub", "qrsh", "qlogin")

    def job_id(self, environ: Mapping[str, str]) -> str:
        # JOB_ID is a common name, and SGE_ROOT is set in login shells too. These are set only in a job.
        is_job = any(name in environ for name in ("SGE_TASK_ID", "SGE_JOB_SPOOL_DIR", "PE_HOSTFILE"))
        return super().job_id(environ) if is_job else ""

    def slots(self, machine: Machine) -> tuple[Slots, ...]:
        if path := machine.environ.get("PE_HOSTFILE"):
            return summed(map(str.split, machine.text(path).splitlines()))
        return summed([(machine.hostname, machine.environ.get("NSLOTS", ""))])

    def placement(self, machine: Machine) -> JobQueue:
        """QUEUE is a common name too."""
        return super().placement(machine) if self.job_id(machine.environ) else JobQueue()
