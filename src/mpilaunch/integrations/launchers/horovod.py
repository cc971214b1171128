"""Horovod's horovodrun, from its source."""

from mpilaunch.integrations.launchers.base import Launcher, RankVariables
from mpilaunch.integrations.syntax import ARGPARSE, Syntax

# Horovod 0.28.
HOROVODRUN = Syntax(
    switches="""h v autotune cb check-build disable-cache gloo help hierarchical-allgather hierarchical-allreduce jsrun
        log-hide-timestamp log-with-timestamp log-without-timestamp mpi mpi-threads-disable no-autotune
        no-hierarchical-allgather no-hierarchical-allreduce no-log-hide-timestamp no-mpi-threads-disable
        no-stall-check no-timeline-mark-cycles no-torus-allreduce prefix-output-with-timestamp prefix-timestamp
        stall-check tcp timeline-mark-cycles torus-allreduce verbose version""",
    values="""H i p autotune-bayes-opt-max-samples autotune-gaussian-process-noise autotune-log-file
        autotune-steps-per-sample autotune-warmup-samples binding-args cache-capacity config-file cycle-time-ms
        elastic-timeout fusion-threshold-mb gloo-timeout-seconds host-discovery-script hostfile hosts log-level
        max-np max-num-proc min-np min-num-proc mpi-args network-interface network-interfaces np num-nccl-streams
        num-proc output-filename reset-limit slots-per-host ssh-identity-file ssh-port
        stall-check-shutdown-time-seconds stall-check-warning-time-seconds start-timeout thread-affinity
        timeline-filename""",
    pairs="blacklist-cooldown-range",
    one_dash="np cb hostfile prefix-timestamp",
    style=ARGPARSE,
)


class Horovodrun(Launcher):
    name = title = "horovodrun"
    commands = ("horovodrun",)
    syntax = HOROVODRUN
    size_options = "np num-proc"
    host_options = "H hosts hostfile host-discovery-script"
    rank_variables = RankVariables.beginning("HOROVOD_")
