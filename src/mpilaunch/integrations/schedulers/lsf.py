"""LSF, from its documentation; it has not been run."""

from collections.abc import Mapping

from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.schedulers.base import Scheduler, counted, summed
from mpilaunch.model.start import Slots


class Lsf(Scheduler):
    name = "lsf"
    job_variables = ("LSB_JOBID",)
    index_variable = "LSB_JOBINDEX"
    host_variables = ("LSB_MCPU_HOSTS", "LSB_HOSTS", "LSB_DJOB_HOSTFILE")
    variable_prefixes = ("LSB_", "LSF_")
    queue_variable = "LSB_QUEUE"
    account_variable = "LSB_PROJECT_NAME"
    tmpdir_variable = "__LSF_JOB_TMPDIR__"
    submit_commands = ("bsub", "blaunch", "lsrun")
    submit_hints = ("bsub", "blaunch")

    def is_task(self, environ: Mapping[str, str]) -> bool:
        return "LSF_PM_TASKID" in environ  # blaunch numbers its tasks

    def slots(self, machine: Machine) -> tuple[Slots, ...]:
        environ = machine.environ
        if words := environ.get("LSB_MCPU_HOSTS", "").split():
            return summed(zip(words[::2], words[1::2]))
        # These name a host once for each slot. A large job has only the file.
        return counted((environ.get("LSB_HOSTS") or machine.text(environ.get("LSB_DJOB_HOSTFILE", ""))).split())
