"""IBM's jsrun, from its manual."""

from mpilaunch.integrations.launchers.base import Launcher, RankVariables
from mpilaunch.integrations.syntax import GETOPT, Syntax

# IBM's jsrun is closed source: these are the options that LLNL's Spindle knows of it. Its -h is --chdir.
JSRUN = Syntax(
    switches="? V i help immediate usage version",
    values="""A D E F H I J K L M P S U X Z a b c d e f g h k l m n o p r t x allocate-only appfile bind chdir
        cpu-per-rs env env-eval env-no-propagate erf-input erf-output erf-output-pidx exclude-hosts exit-on-error
        gpu-per-rs latency-priority launch-distribution launch-node-task memory-per-rs np nrs pre-post-exec
        print-placement progress rs-per-host rs-per-socket save-resources smpiargs stdin-rank stdio-input stdio-mode
        stdio-stderr stdio-stdout tasks-per-rs use-reservation use-resources use-spindle""",
    style=GETOPT._replace(abbreviates=False),
)


class Jsrun(Launcher):
    name = title = "jsrun"
    commands = ("jsrun",)
    syntax = JSRUN
    size_options = "p np"
    program_file_options = "f appfile erf-input"
    is_remote = True
    rank_variables = RankVariables.beginning("JSM_NAMESPACE_")
