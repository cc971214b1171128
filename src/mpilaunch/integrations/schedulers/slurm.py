"""Slurm: its allocations and its configuration. Its hooks have a file of their own, and srun is among the launchers.

Only `running_jobs`, `launcher_pids`, `shown_jobs`, `addresses`, the proofs and `on_each_node`'s command contact the
controller.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mpilaunch import masking
from mpilaunch.integrations import host_lists
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.schedulers.base import JobQueue, RunningJob, Scheduler
from mpilaunch.model.enums import Hint, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import Allocation
from mpilaunch.model.plan import Draft
from mpilaunch.model.program import Command
from mpilaunch.model.start import Slots
from mpilaunch.text import last, short_host, whole_number

_CONFIGURATIONS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_CREDENTIALS = ("/run/munge/munge.socket.2", "/run/slurm/sack.socket")
_MEMORY_VARIABLES = ("SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_MEM_PER_NODE")
_FIRST_COMPONENT = "_HET_GROUP_0"
_FIRST_YEAR_OF_NO_VNI = 23
MAX_INCLUDE_DEPTH = 4
LAST_REAL_STEP = 0xFFFFFFF0  # a batch script and salloc's shell have higher numbers
_QUESTION_NAME = "mpilaunch"  # of the steps that carry our questions
_CLOCK_SLACK = 2  # seconds
# A job that has been requeued is pending, and its next run starts with an empty TMPDIR.
_NOT_RUNNING = """BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PENDING PREEMPTED REQUEUE_HOLD
    SPECIAL_EXIT TIMEOUT""".split()


def configuration(command: str, machine: Machine) -> str:
    """The slurm.conf that one of Slurm's commands would read."""
    prefix = os.path.dirname(os.path.dirname(machine.real_path(command or "/usr/bin/srun")))
    candidates = [machine.environ.get("SLURM_CONF", ""), f"{prefix}/etc/slurm.conf", *_CONFIGURATIONS]
    return next(filter(machine.is_file, candidates), "")


def _lines(path: str, machine: Machine, depth: int = 0) -> Iterator[str]:
    """Those of slurm.conf and the files that it includes, without comments."""
    text = re.sub(r"\\[ \t]*\n", "", re.sub(r"(?<!\\)#.*", "", machine.text(path)))
    for line in text.splitlines():
        include = re.match(r"\s*Include\s+(\S+)", line, re.IGNORECASE)
        if not include:
            yield line
        elif depth < MAX_INCLUDE_DEPTH:
            cluster = last(_values(text, "ClusterName"))
            yield from _lines(
                os.path.join(os.path.dirname(path), include[1].replace("%c", cluster)), machine, depth + 1
            )


def _values(text: str, key: str) -> list[str]:
    found = re.findall(rf'(?<!\S){key}[ \t]*=[ \t]*(?:"([^"\n]*)"|(\S+))', text, re.IGNORECASE)
    return [quoted or plain for quoted, plain in found if quoted or plain]


def per_node(counts: str) -> list[int]:
    """Slurm writes "2(x3),1" for two on each of three nodes and one on a fourth."""
    runs = re.findall(r"(\d{1,9})(?:\(x(\d{1,6})\))?", counts)
    return [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]


def settings(path: str, key: str, machine: Machine) -> list[str]:
    """Every value that slurm.conf gives a key, in order."""
    return _values("\n".join(_lines(path, machine)), key)


def setting(path: str, key: str, machine: Machine) -> str:
    """The last one."""
    return last(settings(path, key, machine))


def client_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Slurm's commands read a job's and a step's variables as options, so they get only what they need to run."""
    kept = ("PATH", "HOME", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
    return {name: environ[name] for name in kept if name in environ}


def _reserves_slingshot(machine: Machine) -> bool:
    """Whether a step on several nodes takes a VNI and a share of each NIC, which the job's own step may have used up.

    From 23.02 a step can do without. Before that, the option is an error.
    """
    srun = machine.which("srun")
    if not setting(configuration(srun, machine), "SwitchType", machine).endswith("hpe_slingshot"):
        return False
    version = re.search(r"(\d+)\.\d+", machine.output([srun, "--version"], depends_on=None))
    return bool(version and int(version[1]) >= _FIRST_YEAR_OF_NO_VNI)


def _of_each_part(name: str, environ: Mapping[str, str]) -> list[str]:
    """That variable's values in a heterogeneous job. An srun that has made the job sets only the older names."""
    values = []
    for part in range(whole_number(environ.get("SLURM_HET_SIZE", "")) or 0):
        value = environ.get(f"{name}_PACK_GROUP_{part}") or environ.get(f"{name}_HET_GROUP_{part}")
        if not value:
            break
        values.append(value)
    return values


def shown_jobs(number: str, machine: Machine, *options: str) -> list[str] | None:
    """The controller's line on that job, or on each of its components. None if it did not answer."""
    shown = machine.output([machine.which("scontrol"), "--oneliner", *options, "show", "job", number], depends_on=None)
    lines = [line for line in shown.splitlines() if line.startswith("JobId=")]
    if not lines:
        return [] if "Invalid job id specified" in shown else None
    # An array's number is also that of its last element, and Slurm shows all elements for it.
    return [line for line in lines if re.match(rf"JobId={number} |JobId=\d+ HetJobId={number} ", line)] or lines


class _Accounted(NamedTuple):
    """A line of sacct's, on a job or on one of its steps."""

    typed_id: str  # such as 7+1.0 for a step of a heterogeneous job, or 7_3 for an array's element
    raw_id: str
    state: str
    exit_code: str
    start: str
    end: str
    name: str

    @property
    def step(self) -> str:
        return self.raw_id.partition(".")[2].partition("+")[0]

    def is_of(self, job_id: str) -> bool:
        """sacct takes an array's id for all of its elements, although it is also the last one's own."""
        return self.raw_id.partition(".")[0] == job_id or self.typed_id.startswith(f"{job_id}+")

    def was_running(self, moment: float) -> bool:
        start, end = whole_number(self.start), whole_number(self.end)
        return start is not None and start - _CLOCK_SLACK <= moment <= (end or moment) + _CLOCK_SLACK


def _accounted(job_id: str, moment: float, machine: Machine) -> list[_Accounted]:
    """Return the lines of what ran at that moment. A requeued job uses its steps' ids again."""
    sacct, fields = machine.which("sacct"), "JobID,JobIDRaw,State,ExitCode,Start,End,JobName"
    options = ["--noheader", "--parsable2", "--duplicates", f"--format={fields}", f"--jobs={job_id}"]
    listed = machine.output(["env", "SLURM_TIME_FORMAT=%s", sacct, *options], depends_on=None) if sacct else ""
    count = len(_Accounted._fields)
    rows = (line.split("|", count - 1) for line in listed.splitlines())
    lines = (_Accounted(*row) for row in rows if len(row) == count)
    return [line for line in lines if line.is_of(job_id) and line.was_running(moment)]


class Slurm(Scheduler):
    name = "slurm"
    job_variables = ("SLURM_JOB_ID", "SLURM_JOBID")
    array_variables = ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")
    node_count_variables = ("SLURM_JOB_NUM_NODES", "SLURM_NNODES")
    host_variables = ("SLURM_NODELIST", "SLURM_JOB_NODELIST")
    variable_prefixes = ("SLURM_",)
    step_variable = "SLURM_STEP_ID"
    queue_variable = "SLURM_JOB_PARTITION"
    account_variable = "SLURM_JOB_ACCOUNT"
    qos_variable = "SLURM_JOB_QOS"
    node_variables = ("SLURMD_NODENAME", "SLURM_CONF")
    tmpdir_variable = "SLURM_TMPDIR"
    default_tmpdir = "/tmp"
    submit_commands = ("sbatch", "salloc")
    submit_hints = ("sbatch", "salloc", "submitit")
    task_parent = "slurmstepd"
    node_daemon = "slurmd"
    node_daemon_settings = "/etc/default/slurmd or /etc/sysconfig/slurmd"
    configuration_variable = "SLURM_CONF"
    rival_variables = ("SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES")
    launcher = "srun"

    def parts(self, environ: Mapping[str, str]) -> list[tuple[Allocation, str]]:
        ids, hosts = _of_each_part("SLURM_JOB_ID", environ), _of_each_part("SLURM_JOB_NODELIST", environ)
        if self.job_id(environ) not in ids:  # a job inherits these from a heterogeneous one that has submitted it
            return []
        return [(Allocation(self.name, ids[0], part), its_hosts) for part, its_hosts in enumerate(hosts)]

    def has_other_nodes(self, environ: Mapping[str, str]) -> bool:
        # A heterogeneous job's count is that of its first component.
        return bool(environ.get("SLURM_HET_SIZE")) or super().has_other_nodes(environ)

    def slots(self, machine: Machine) -> tuple[Slots, ...]:
        # Of a heterogeneous job, srun takes the first component. salloc names its variables only with a suffix.
        first = {name.removesuffix(_FIRST_COMPONENT): value for name, value in machine.environ.items()}
        environ = first | dict(machine.environ)
        try:
            hosts = host_lists.expand(self.hosts(environ))
        except ValueError:
            return ()
        tasks = per_node(environ.get("SLURM_TASKS_PER_NODE", ""))
        cpus = per_node(environ.get("SLURM_JOB_CPUS_PER_NODE", "")) or tasks
        if len(cpus) != len(hosts):
            return ()
        # Inside a step, the tasks are the step's, which may lie on fewer nodes.
        return tuple(map(Slots, hosts, tasks if len(tasks) == len(hosts) else cpus, cpus))

    def has_chosen_tasks(self, environ: Mapping[str, str]) -> bool:
        return "SLURM_NTASKS" in environ or "SLURM_NTASKS_PER_NODE" in environ

    def asked_tasks(self, environ: Mapping[str, str]) -> int:
        return whole_number(environ.get("SLURM_NTASKS")) or 0

    def requested(self, command: Command, environ: Mapping[str, str]) -> JobQueue | None:
        # In an allocation srun starts a step, whatever partition it names.
        if command.launcher != self.launcher or self.job_id(environ) or command.option("jobid"):
            return None
        if len(command.programs) > 1:  # the parts of a heterogeneous job may each have their own
            return JobQueue()
        variables = {**environ, **dict(command.head.variables)}

        def given(short: str, name: str) -> str:
            return command.value(short, name) or variables.get(f"SLURM_{name.upper()}", "")

        partition, constraint = given("p", "partition"), given("C", "constraint")
        # Of a list of partitions, or of features with alternatives or counts, Slurm has yet to choose.
        features = re.split(r"[&,]", constraint) if re.fullmatch(r"[\w.=&,-]+", constraint) else ()
        return JobQueue(
            "" if "," in partition else partition, given("A", "account"), given("q", "qos"), tuple(features)
        )

    def node_features(self, machine: Machine) -> tuple[str, ...]:
        """From slurm.conf, since every rank may ask. Features that were changed with scontrol do not show there."""
        from mpilaunch.integrations import host_lists  # only a profile that matches by feature pays for it

        name = machine.environ.get("SLURMD_NODENAME") or short_host(machine.hostname)
        default = ""
        for line in _lines(configuration(machine.which("scontrol"), machine), machine):
            for nodes in _values(line, "NodeName")[:1]:
                features = last(_values(line, "Features?")) or default
                if nodes.upper() == "DEFAULT":
                    default = features
                elif any(
                    host_lists.matches_pattern(pattern, name) for pattern in (nodes, *_values(line, "NodeHostname"))
                ):
                    return tuple(features.split(","))
        return ()

    def can_submit(self, machine: Machine) -> bool:
        """The distribution's sbatch needs a configuration, or a credential to fetch one. Another may have its own."""
        sbatch = machine.which("sbatch")
        return bool(
            (sbatch and machine.real_path(sbatch) != "/usr/bin/sbatch")
            or configuration(sbatch, machine)
            or any(map(machine.environ.get, ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")))
            or any(map(machine.exists, _CREDENTIALS))
        )

    def hosts(self, environ: Mapping[str, str]) -> str:
        return environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")

    def addresses(self, node: str, machine: Machine) -> list[str]:
        """The controller knows those of cloud and dynamic nodes too, which slurm.conf does not."""
        scontrol = machine.which("scontrol")
        shown = machine.output([scontrol, "--oneliner", "show", "node", node], depends_on=None) if scontrol else ""
        return [*_values(shown, "NodeHostName")[:1], *_values(shown, "NodeAddr")[:1]]

    def running_jobs(self, machine: Machine, *, everyones: bool = False) -> list[RunningJob]:
        if not (self.can_submit(machine) and machine.which("squeue")):
            return []
        fields = "JobID:24,JobArrayID:48,AllocNodes:128,AllocSID:16,BatchFlag:8,NodeList:4096"
        # Without --all, squeue and scontrol leave out the jobs in hidden partitions.
        whose = ["--all"] if everyones else ["--all", "--me"]
        argv = [machine.which("squeue"), *whose, "-h", "-t", "RUNNING", "-O", fields]
        listing = machine.output(argv, depends_on=None)
        rows = [row for row in map(str.split, listing.splitlines()) if len(row) == 6 and row[3].isdigit()]
        return [
            RunningJob(job, array, hosts, short_host(host), int(sid), batch != "0", self._allocation(job, array))
            for job, array, host, sid, batch, hosts in rows
        ]

    def _allocation(self, job_id: str, as_typed: str) -> Allocation:
        """The second part of the heterogeneous job 7 is typed as 7+1."""
        whole, plus, part = as_typed.partition("+")
        return Allocation(self.name, whole, whole_number(part)) if plus else Allocation(self.name, job_id)

    def may_use(self, job: RunningJob, session: int, argv: Sequence[str], machine: Machine) -> bool:
        # A job is recorded with the session that asked for it, and one shell may have asked for many.
        is_from_here = job.session == session and job.submit_host == short_host(machine.hostname)
        named = re.findall(r" --jobid[= ](\S+)", " ".join(argv))
        return (is_from_here and not job.is_batch) or any(map(job.is_named, named))

    def launcher_pids(self, job_id: str, machine: Machine) -> set[int] | None:
        if not machine.which("scontrol"):
            return None
        argv = [machine.which("scontrol"), "--all", "--oneliner", "show", "step", job_id]
        shown = machine.output(argv, depends_on=None)
        sruns = re.findall(r" SrunHost:Pid=(\S+):(\d+)", shown)
        if not sruns:
            return set() if re.search(r"^Job step \S+ not found", shown, re.MULTILINE) else None
        here = short_host(machine.hostname)
        return {int(pid) for host, pid in sruns if short_host(host) == here}

    def client_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        return client_environment(environ)

    def configuration_of_daemon(self, argv: Sequence[str], environ: Mapping[str, str]) -> str:
        named = [second for first, second in zip(argv, argv[1:]) if first == "-f"]
        named += [word[2:] for word in argv if word.startswith("-f/")]
        return last(named) or environ.get("SLURM_CONF", "")

    def is_parent_in(self, title: str, job_id: str) -> bool:
        return f"[{job_id}." in title

    def has_run_out_of_time(self, job_id: str, machine: Machine) -> bool:
        shown = shown_jobs(job_id, machine) if whole_number(job_id) is not None and self.can_submit(machine) else None
        return any(re.search(r" JobState=(?:TIMEOUT|COMPLETING Reason=TimeLimit) ", line) for line in shown or ())

    def cluster(self, machine: Machine) -> str:
        named = machine.environ.get("SLURM_CLUSTER_NAME")
        return (named or setting(configuration(machine.which("scontrol"), machine), "ClusterName", machine)).lower()

    def proof_of_failure(self, job_id: str, step: str, moment: float, machine: Machine) -> str:
        if whole_number(job_id) is None or not self.can_submit(machine):
            return ""
        if lines := _accounted(job_id, moment, machine):
            if any(line.state == "NODE_FAIL" for line in lines):
                return "Slurm says that its job has lost a node"
            users = [line for line in lines if line.step.isdigit() and line.name != _QUESTION_NAME]
            own = [line for line in lines if line.step == step] if step else users
            has_failed = any(line.exit_code != "0:0" for line in own)
            return "Slurm says that another of its tasks has failed" if has_failed else ""
        # Without accounting, the controller knows the worst of a job's steps for a few minutes.
        shown = shown_jobs(job_id, machine, "--details") or ()
        ended = " ".join(line for line in shown if " JobState=RUNNING " not in line)
        has_failed = bool(re.search(r" JobState=NODE_FAIL | DerivedExitCode=(?!0:0)", ended))
        return "Slurm says that a step of its job has failed" if has_failed else ""

    def proof_of_end(self, job_id: str, machine: Machine) -> str | None:
        if whole_number(job_id) is None:
            return ""
        jobs = shown_jobs(job_id, machine) if self.can_submit(machine) else None
        if not jobs:
            return None if jobs is None else f"Slurm no longer knows job {job_id}"
        # A job's name may look like a field, so every state in the lines counts.
        states = sorted({state for line in jobs for state in re.findall(r" JobState=(\S+)", line)})
        has_ended = states and all(state in _NOT_RUNNING for state in states)
        return f"Slurm says that job {job_id} is {' and '.join(states)}" if has_ended else ""

    def on_each_node(
        self, job: Allocation, nodes: int, words: Sequence[str], machine: Machine
    ) -> tuple[list[str], dict[str, str]]:
        own = client_environment(machine.environ)
        size = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpus-per-task=1"]
        manner = ["--overlap", "--mpi=none", "--cpu-bind=none", "--gres=none", "--kill-on-bad-exit=0", "--chdir=/"]
        manner += ["--network=no_vni"] if _reserves_slingshot(machine) else []
        # Without its allocation's variables, srun starts nothing in a heterogeneous job unless it is told the part.
        where = [f"--jobid={job.id}"] + ([] if job.part is None else [f"--het-group={job.part}"])
        argv = ["srun", *where, *size, *manner, f"--job-name={_QUESTION_NAME}", "--quiet", "--input=none", *words]
        return argv, own | {"MPILAUNCH_DISABLE": "1"}  # the task prolog has nothing to do for it

    def on_nodes(
        self, job: Allocation, hosts: Sequence[str], words: Sequence[str], machine: Machine
    ) -> tuple[list[str], dict[str, str]]:
        # A site's WaitTime would end the slower nodes' tasks.
        return self.on_each_node(job, len(hosts), [f"--nodelist={','.join(hosts)}", "--wait=0", *words], machine)

    def repair(self, plan: Draft, facts: Facts) -> None:
        """Slurm's commands read the variables of the job around them as options."""
        command = facts.command
        if command.launcher != "srun" and os.path.basename(command.head.argv[0]) not in self.submit_commands:
            return
        # A user may set SLURM_CPU_BIND on purpose, but only a step sets the list.
        if "SLURM_STEP_ID" in facts.environ and "SLURM_CPU_BIND_LIST" in facts.environ:
            for name in [name for name in plan.environ if name.startswith("SLURM_CPU_BIND")]:
                plan.set(name, None, "it is the binding of the step around this one", "slurm-nested")
        rivals = [name for name in _MEMORY_VARIABLES if name in plan.environ]
        if len(rivals) > 1 and not command.unknown and not command.option("mem", "mem-per-cpu", "mem-per-gpu"):
            message, fix = "Slurm refuses rival memory variables", f"unset all but one of {' '.join(rivals)}"
            plan.findings.append(finding("slurm-nested", Severity.WARNING, message, fix=fix))

    def check(self, facts: Facts, environ: Mapping[str, str]) -> Iterator[Finding]:
        gpus = len(facts.node.gpus or ()) if facts.node and not facts.gpu else 0
        is_alone = facts.local_size == 1 and not facts.command.launcher and facts.rank.launcher in ("", "srun")
        has_one_task = self._tasks_for_lightning(facts) == 1 or facts.is_rank
        if (
            self._tasks_for_lightning(facts)
            and has_one_task
            and is_alone
            and gpus > 1
            and Hint.JOINS_RANKS in facts.hints  # the library's name alone may be that of a package to install
            and not facts.command.asks_for_help
            and Hint.ONE_DEVICE not in facts.hints
        ):
            message = f"Lightning expects a Slurm task for each GPU, but this node has one task and {gpus} GPUs"
            fix = _for_lightning(str(gpus), facts.command.argv)
            yield finding("slurm-task-count", Severity.WARNING, message, fix=fix)

    def check_lone_rank(self, facts: Facts, argv: Sequence[str], gpus: int, *, is_waiting: bool) -> Finding | None:
        tasks, job = self._tasks_for_lightning(facts), f"job {facts.allocation.id}"
        why = "under Slurm, Lightning starts no processes itself, whatever its `devices` says"
        if tasks > 1 and is_waiting:
            message = f"Lightning waits for the {tasks} tasks of {job}, but only this one was started"
            fix = _start_with_auto(argv)
        elif tasks == 1 and not is_waiting and gpus != 1 and Hint.ONE_DEVICE not in facts.hints:
            message = f"Lightning runs as rank 0 of 1, since {job} has one task"
            fix = _for_lightning(str(gpus or "DEVICES"), argv)
        else:
            return None
        return finding("slurm-task-count", Severity.WARNING, message, why, fix=fix)

    def _tasks_for_lightning(self, facts: Facts) -> int:
        """The number of ranks that it takes from Slurm. With one of these names for the job, it starts its own."""
        is_managed = facts.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")
        is_managed &= Hint.STARTS_RANKS not in facts.hints
        return self.asked_tasks(facts.environ) if is_managed and Hint.LIGHTNING in facts.hints else 0


def _for_lightning(devices: str, argv: Sequence[str]) -> str:
    return f"submit with --ntasks-per-node={devices}, and {_start_with_auto(argv)}"


def _start_with_auto(argv: Sequence[str]) -> str:
    return f"start it with: {masking.command_line(['mpilaunch', '-n', 'auto', *argv])}"
