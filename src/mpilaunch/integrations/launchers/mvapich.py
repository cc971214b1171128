"""The ranks of MVAPICH's mpirun_rsh, from its documentation."""

from mpilaunch.integrations.launchers.base import Launcher, RankVariables


class Mvapich(Launcher):
    name = title = "mvapich"
    rank_variables = RankVariables.beginning("MV2_COMM_WORLD_")
    identity_prefixes = ("MV2_COMM_WORLD_",)
