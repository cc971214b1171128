"""`flux run`, from its source and manual."""

from mpilaunch.integrations.launchers.base import Launcher, RankVariables
from mpilaunch.integrations.syntax import UNABBREVIATED, Syntax

# `flux run` of flux-core 0.88. A site's plugins add options that are unknown here.
FLUX_RUN = Syntax(
    switches="l u v x debug-emulate dry-run exclusive label-io list-plugins quiet unbuffered verbose",
    values="""B N S c g n o q t add-file bank begin-time cores cores-per-task cwd dependency env env-file env-remove
        error flags gpus-per-node gpus-per-task input job-name nodes ntasks output queue requires rlimit setattr
        setopt signal taskmap tasks-per-core tasks-per-node time-limit urgency wait-event""",
    unreadable="help",  # takes the next word if there is one
    style=UNABBREVIATED,
)


class FluxRun(Launcher):
    name = title = "flux"
    commands = ("flux run",)
    syntax = FLUX_RUN
    size_options = "n ntasks"
    is_remote = True
    rank_variables = RankVariables("FLUX_TASK_RANK", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID")
    job_variables = ("FLUX_JOB_ID",)
