"""PBS and Torque, from their documentation and OpenPBS's source; only an imitation has been run.

PBS makes a TMPDIR for each job. Only Torque counts a job's nodes. The ranks of PALS have a file among the launchers.

PBS gives every job NCPUS and OMP_NUM_THREADS, both with the first chunk's `ompthreads`, or else its `ncpus`. So the one
is no count of a node's CPUs, and the other need not be anybody's choice.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.schedulers.base import Scheduler, counted
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.start import Slots
from mpilaunch.text import last, short_host, whole_number

_THREADS = "NCPUS"
_SETTINGS = "/etc/pbs.conf"


class Pbs(Scheduler):
    name = "pbs"
    job_variables = ("PBS_JOBID",)
    node_count_variables = ("PBS_NUM_NODES",)
    host_variables = ("PBS_NODEFILE",)
    variable_prefixes = ("PBS_",)
    queue_variable = "PBS_QUEUE"
    submit_commands = submit_hints = ("qsub", "pbsdsh", "pbs_tmrsh")

    def slots(self, machine: Machine) -> tuple[Slots, ...]:
        """Torque's file has a line for each CPU, and PBS's for each MPI process that was asked for."""
        found = counted(machine.text(machine.environ.get("PBS_NODEFILE", "")).split())
        return tuple(slots._replace(cpus=0) for slots in found) if _THREADS in machine.environ else found

    def with_cpus(self, slots: tuple[Slots, ...], machine: Machine) -> tuple[Slots, ...]:
        """The job's exec_host has HOST/INDEX*CPUS for each chunk, without the last part for one CPU."""
        qstat = machine.which("qstat") if _THREADS in machine.environ else ""
        shown = machine.output([qstat, "-f", self.job_id(machine.environ)], depends_on=None) if qstat else ""
        chunks = last(re.findall(r"^ +exec_host = (\S+)", shown.replace("\n\t", ""), re.MULTILINE))
        cpus: Counter[str] = Counter()
        for host, count in re.findall(r"([^+/]+)/\d+(?:\*(\d+))?", chunks):
            cpus[short_host(host)] += int(count or 1)
        return tuple(node._replace(cpus=cpus[short_host(node.host)] or node.cpus) for node in slots)

    def own_threads(self, environ: Mapping[str, str]) -> int:
        given = environ.get(_THREADS)
        return (whole_number(given) or 0) if given == environ.get("OMP_NUM_THREADS") else 0

    def is_task(self, environ: Mapping[str, str]) -> bool:
        return environ.get("PBS_TASKNUM", "1") != "1"

    def skipped_epilog(self, machine: Machine) -> Finding | None:
        """Only root can read these files."""
        settings = dict(re.findall(r"^(PBS_(?:MOM_)?HOME)=(\S+)", machine.text(_SETTINGS), re.MULTILINE))
        private = f"{settings.get('PBS_MOM_HOME') or settings.get('PBS_HOME')}/mom_priv"
        if not settings or "mpilaunch" not in machine.text(f"{private}/epilogue"):
            return None
        names = [name for name in machine.entries(f"{private}/hooks") if name.endswith(".HK")]
        hooks = {name.removesuffix(".HK"): machine.text(f"{private}/hooks/{name}") for name in names}
        enabled = {name: text for name, text in hooks.items() if "enabled=false" not in text}
        rivals = [name for name, text in enabled.items() if re.search(r"^event=.*execjob_epilogue", text, re.MULTILINE)]
        if not rivals or any("mpilaunch" in machine.text(f"{private}/hooks/{name}.PY") for name in enabled):
            return None
        message = f"PBS does not run {private}/epilogue, since the hook {rivals[0]} has the event execjob_epilogue"
        fix = "import share/mpilaunch/epilogs/pbs-hook as a hook; its first lines have the commands"
        return finding("epilog-skipped", Severity.WARNING, message, fix=fix)
