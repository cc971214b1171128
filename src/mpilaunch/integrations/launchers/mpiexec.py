"""An mpirun or mpiexec of unknown make: Cray's PALS, a site's script, or one that `uv run` looks up.

Its command line is read as far as all known ones agree. It is never rewritten, nor known to stay on this node.
"""

from __future__ import annotations

from mpilaunch.integrations.launchers.hydra import Hydra
from mpilaunch.integrations.launchers.mpirun import Mpirun
from mpilaunch.integrations.launchers.open_mpi import Orte, Prte
from mpilaunch.integrations.syntax import Style, Syntax

_KNOWN = (Orte, Prte, Hydra)
# Cray PALS, as far as sites' guides show it. The MPI standard gives -soft a value, and Open MPI 5 does not.
_OTHERS = Syntax(values="n d ppn depth cpu-bind soft")


def _agreed(*syntaxes: Syntax) -> Syntax:
    """The options that take the same number of words in every one of these that has them."""
    switches = {name for syntax in syntaxes for name in f"{syntax.switches} {syntax.optional}".split()}
    values = {name for syntax in syntaxes for name in syntax.values.split()}
    pairs = {name for syntax in syntaxes for name in syntax.pairs.split()}
    unreadable = {name for syntax in syntaxes for name in syntax.unreadable.split()}
    unreadable |= (switches & values) | (switches & pairs) | (values & pairs)
    return Syntax(
        switches=" ".join(switches - unreadable),
        values=" ".join(values - unreadable),
        pairs=" ".join(pairs - unreadable),
        unreadable=" ".join(unreadable),
        style=Style(any_dashes=True, assignments=True),
    )


class Mpiexec(Mpirun):
    name = "mpiexec"
    title = "mpiexec"
    commands = ("mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.openmpi")
    syntax = _agreed(*(known.syntax for known in _KNOWN), _OTHERS)
    size_options = "n np c"
    host_options = " ".join(known.host_options for known in _KNOWN)
    program_file_options = " ".join(known.program_file_options for known in _KNOWN)
    export_options = " ".join(known.export_options for known in _KNOWN)
    start_up_options = " ".join(known.start_up_options for known in _KNOWN)
    remote_options = " ".join(known.remote_options for known in _KNOWN)
    binding_options = " ".join(known.binding_options for known in _KNOWN)
    harmless_options = " ".join(known.harmless_options for known in _KNOWN)

    def leads_off_node(self, variable: str) -> bool:
        return any(known().leads_off_node(variable) for known in _KNOWN)
