"""The job's own program, where that starts the ranks: Lightning, `torch.multiprocessing.spawn`, a shell loop.

No variable marks such ranks. processes/groups.py finds them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mpilaunch.integrations.launchers.base import Launcher
from mpilaunch.model.enums import Recovery


class OwnProgram(Launcher):
    name = "program"
    title = "the program"
    starts_mpi = False
    kills_at_once = False
    reaction_seconds = 10  # Lightning looks at its children every 5 s

    def recovery(self, argv: Sequence[str], environ: Mapping[str, str]) -> Recovery:
        """Nothing shows whether the program is going to replace a dead rank."""
        return Recovery.GOES_ON
