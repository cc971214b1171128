"""PBS and Torque, from their documentation and OpenPBS's source."""

from mpilaunch.integrations.schedulers.base import Scheduler


class Pbs(Scheduler):
    name = "pbs"
    job_variables = ("PBS_JOBID",)
    node_count_variables = ("PBS_NUM_NODES",)
    host_variables = ("PBS_NODEFILE",)
    variable_prefixes = ("PBS_",)
    submit_commands = submit_hints = ("qsub",)
