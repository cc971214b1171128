"""The ranks of Cray's PALS, from sites' guides. Its command is an mpiexec of unknown make."""

from mpilaunch.integrations.launchers.base import Launcher, RankVariables


class Pals(Launcher):
    name = title = "pals"
    rank_variables = RankVariables("PALS_RANKID", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")
    job_variables = ("PALS_APID",)
