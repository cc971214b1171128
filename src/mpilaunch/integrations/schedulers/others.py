"""Any scheduler without a file of its own, such as Cobalt, LoadLeveler, OAR or HTCondor.

Launchers learn of new schedulers sooner than mpilaunch does. So any variable that looks as if it
listed hosts counts as other nodes.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from mpilaunch.integrations.schedulers.base import Scheduler

HOST_LIST = re.compile(r"(?:^|_)(?:NODE|HOST|MACHINE)S?_?(?:FILE|LIST)(?:$|_)")


class Others(Scheduler):
    name = "other"
    variable_prefixes = ("COBALT_", "LOADL_", "OAR_", "PJM_")
    submit_commands = submit_hints = ("condor_submit", "oarsub", "llsubmit", "pjsub")

    def has_other_nodes(self, environ: Mapping[str, str]) -> bool:
        return any(value and HOST_LIST.search(name) for name, value in environ.items())
