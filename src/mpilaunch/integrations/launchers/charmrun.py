"""Charm++'s charmrun, from the source of version 8.

It also takes options after the program, and hosts from files that it reads unasked. So where it runs is never known.
"""

from mpilaunch.integrations.launchers.base import Launcher
from mpilaunch.integrations.syntax import Style, Syntax

_SWITCHES = """auto-provision autoProvision charmdebug child-charmrun debug debug-no-pause help hierarchical-start
    in-xterm interactive local mpiexec mpiexec-no-n oneWthPerCore oneWthPerHost oneWthPerPU oneWthPerSocket quiet
    scalable-start server shrinkexpand ssh-display usehostname va-randomization verbose""".split()
CHARMRUN = Syntax(
    switches=" ".join([*_SWITCHES, "no-xrdb", *(f"no-{name}" for name in _SWITCHES)]),
    values="""n p batch charmrun-port debug-commands debugger display maxssh newp nodegroup nodelist np numHosts oldp
        ppn processPerCore processPerHost processPerPU processPerSocket remote-shell runscript server-auth
        server-port timelimit timeout useip xterm""",
    style=Style(sign="+", any_dashes=True, attaches=True, equals=False),
)


class Charmrun(Launcher):
    name = title = "charmrun"
    commands = ("charmrun",)
    syntax = CHARMRUN
    size_options = "n np"  # +p counts worker threads
    host_options = "nodelist nodegroup"
    starts_mpi = False
    may_start_mpirun = True  # in builds on MPI, it is a script that does
