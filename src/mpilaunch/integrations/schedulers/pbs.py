"""PBS and Torque, from their documentation and OpenPBS's source; they have not been run.

PBS makes a TMPDIR for each job. Only Torque counts a job's nodes. The ranks of PALS have a file among the launchers.
"""

from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.schedulers.base import Scheduler, counted
from mpilaunch.model.start import Slots
from mpilaunch.text import whole_number


class Pbs(Scheduler):
    name = "pbs"
    job_variables = ("PBS_JOBID",)
    node_count_variables = ("PBS_NUM_NODES",)
    host_variables = ("PBS_NODEFILE",)
    variable_prefixes = ("PBS_",)
    queue_variable = "PBS_QUEUE"
    submit_commands = submit_hints = ("qsub", "pbsdsh", "pbs_tmrsh")

    def slots(self, machine: Machine) -> tuple[Slots, ...]:
        found = counted(machine.text(machine.environ.get("PBS_NODEFILE", "")).split())
        # The file has a line for each MPI process that was asked for, however many CPUs the node gives.
        cpus = whole_number(machine.environ.get("NCPUS")) or 0
        return tuple(slots._replace(cpus=max(slots.cpus, cpus)) for slots in found)
