"""Flux, from its documentation. `flux run` has a file among the launchers."""

from mpilaunch.integrations.schedulers.base import Scheduler


class Flux(Scheduler):
    name = "flux"
    job_variables = ("FLUX_JOB_ID",)
    node_count_variables = ("FLUX_JOB_NNODES",)
    host_variables = ("FLUX_URI",)  # all that a batch script has
    variable_prefixes = ("FLUX_",)
    tmpdir_variable = "FLUX_JOB_TMPDIR"
    # Options and aliases may stand before `submit`, `batch` or `alloc`, so anything but `flux run` counts.
    submit_commands = ("flux",)
    submit_hints = ("flux submit", "flux bulksubmit", "flux batch", "flux alloc")
