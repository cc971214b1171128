"""Slurm's srun."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from mpilaunch import masking
from mpilaunch.integrations import host_lists, mpi
from mpilaunch.integrations.end_report import EndReport
from mpilaunch.integrations.launchers.base import Launcher, LaunchOrigin, Mismatch, RankVariables, TrialLaunch
from mpilaunch.integrations.machine import Machine, is_this_host
from mpilaunch.integrations.mpi.base import Starter
from mpilaunch.integrations.mpi.open_mpi import OpenMpi
from mpilaunch.integrations.schedulers import slurm
from mpilaunch.integrations.syntax import Syntax, occupied
from mpilaunch.model.enums import Hint, MpiUse, Severity, WireProtocol
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.plan import Draft
from mpilaunch.model.program import Command, Library, ParsedOption, Plugins, Program
from mpilaunch.model.rank import Ancestor, Rank, RankInfo
from mpilaunch.model.start import Layout, Order, Policy, ProgramKind
from mpilaunch.text import first, shortened, whole_number

# Slurm 22.05 to 26.05 and the development branch, with the container options of the pyxis plugin.
# A site's other SPANK plugins add options that are unknown here.
SRUN = Syntax(
    switches="""E H O Q V X Z h l s u v async consolidate-segments contiguous debugger-test disable-status exact help
        hold interactive label multi-prog no-allocate overcommit oversubscribe parsable preserve-env quiet
        quit-on-interrupt reboot spread-job spread-segments stepmgr test-only unbuffered usage use-min-nodes verbose
        version wait-for-children whole container-mount-home no-container-mount-home container-remap-root
        no-container-remap-root container-entrypoint no-container-entrypoint container-entrypoint-log
        container-writable container-readonly""",
    values="""A B C D F G J L M N S T W b c d e i m n o p q r t w x accel-bind account acctg-freq autocomplete bb bbf
        bcast-exclude begin chdir cluster cluster-constraint clusters comment constraint container container-id
        container-type context core-spec cores-per-socket cpu-bind cpu-freq cpus-per-gpu cpus-per-task deadline
        delay-boot dependency distribution epilog error exclude export extra extra-node-info gid gpu-bind gpu-freq
        gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags het-group hint ignore-signals input job-name
        jobid licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update mincpus mpi
        msg-timeout network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node
        ntasks-per-socket ntasks-per-tres open-mode output pack-group partition power prefer priority profile prolog
        qos relative reservation resources runtime segment signal slurmd-debug sockets-per-node switches task-epilog
        task-prolog tasks-per-node thread-spec threads threads-per-core time time-min tmp treewidth tres-bind
        tres-per-task uid wait wckey container-image container-mounts container-workdir container-name container-save
        container-env container-unshare""",
    optional="""I K k bcast compress exclusive external-launcher immediate kill-on-bad-exit nice no-kill oom-kill-step
        overlap propagate pty resv-ports send-libs x11""",
)

_PLUGIN_VARIABLE = "SLURM_MPI_TYPE"
_PLUGINS = {"none": Starter.NONE, "openmpi": Starter.NONE, "pmi2": Starter.PMI2, "pmix": Starter.PMIX}
_PLUGINS_BY_PROTOCOLS = {(): Starter.NONE, (WireProtocol.PMI,): Starter.PMI2, (WireProtocol.PMIX,): Starter.PMIX}
_NARROWING_OPTIONS = """N nodes w nodelist F nodefile multi-prog ntasks-per-node tasks-per-node ntasks-per-core
    ntasks-per-socket ntasks-per-gpu ntasks-per-tres jobid het-group pack-group"""
_GPU_OPTIONS = "G gpus gpus-per-task gpus-per-socket tres-per-task"
_COUNTING_VARIABLE = re.compile(r"SLURM_(?:NPROCS|NTASKS|GPUS_PER_TASK|HOSTFILE|HET_SIZE)")
# Each variable, and what its value holds if it gives every task GPUs of its own.
_PER_TASK_GPUS = {"SLURM_GPUS_PER_TASK": "", "SLURM_TRES_PER_TASK": "gpu", "SLURM_TRES_BIND": "gpu:per_task"}
_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")  # Slurm sets these for each step
_CHOOSES_LIBRARY = re.compile(r"(?:^|,)(?:LD_\w+|MPI4PY_\w+|PYTHONPATH|PYTHONHOME)=")
_UNTRIED_OPTIONS = "o output e error i input pty l label J job-name"
_END_REPORTS = (
    EndReport(
        "srun: error",
        "error",
        r"srun: error: (?P<host>\S+): tasks? (?P<rank>\d+)[\d,-]*: "
        r"(?:Exited with exit code (?P<status>\d+)|(?P<name>[A-Z][A-Za-z ]+))",
        follows_notice=True,
    ),
    EndReport("Job step aborted", "aborted", "srun: Job step aborted", is_notice=True),
    EndReport("Terminating ", "terminating", "srun: .*Terminating (?:StepId|job step)", is_notice=True),
    EndReport(" CANCELLED AT ", "cancelled", r"\*\*\* (?:STEP|JOB) .* CANCELLED AT ", is_notice=True),
)


class Srun(Launcher):
    name = title = "srun"
    commands = process_names = ("srun",)
    syntax = SRUN
    size_options = "n ntasks"
    program_file_options = "multi-prog"
    own_lookup_options = "bcast send-libs container container-id container-type runtime container-image container-name"
    separates_programs = True
    is_remote = True
    wraps_ranks = True
    mismatch_rule = "srun-pmi-mismatch"
    carries_daemons = True
    carrier = "SLURM_MPILAUNCH_SECRETS"  # with that prefix it travels whatever --export says
    hint_words: Mapping[Hint, tuple[str, ...]] = {Hint.OTHER_NODES: ("srun",)}

    rank_variables = RankVariables("SLURM_STEP_ID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    rank_details = ("SLURM_TASK_PID",)
    task_variables = ("SLURM_STEP_ID", "SLURM_STEPID")
    job_variables = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    node_variables = ("SLURMD_NODENAME",)
    first_task_tmpdir = "/tmp"
    leaves_orphans = False  # Slurm ends a step's tasks
    # Short options may follow switches in one word, and long ones may be abbreviated.
    survival_settings = (
        r" -[EHOQXZlsuv]*(?:K0|k(?!\S))| --ki[\w-]*=0| --no-k\w*\b(?!=(?:off|no))"
        r"|SLURM_KILL_BAD_EXIT=0|SLURM_NO_KILL=(?!off|no)"
    )
    end_reports = _END_REPORTS

    def starts_container(self, command: Command) -> bool:
        return any(option.name.startswith("container") for option in command.options)

    def size(self, command: Command, environ: Mapping[str, str]) -> int | None:
        if command.ranks or len(command.programs) > 1:
            return command.ranks
        given = {option.name for option in command.options if option.name in _NARROWING_OPTIONS.split()}
        inherited = whole_number(environ.get("SLURM_NTASKS"))
        if not given and inherited:
            return inherited
        nodes = whole_number(command.value("N", "nodes") or environ.get("SLURM_JOB_NUM_NODES"))
        per_node = whole_number(command.value("ntasks-per-node", "tasks-per-node") or "1")
        if not (nodes and per_node and given <= {"N", "nodes", "ntasks-per-node", "tasks-per-node"}):
            return None
        if inherited:  # whether the options overrule it differs between versions
            is_whole = str(nodes) == environ.get("SLURM_JOB_NUM_NODES") and given <= {"N", "nodes"}
            return inherited if is_whole else None
        has_other_count = command.option(*_GPU_OPTIONS.split()) or any(map(_COUNTING_VARIABLE.match, environ))
        return None if has_other_count else nodes * per_node

    def can_start(self, layout: Layout) -> bool:
        return not layout.is_dictated

    def options_for(self, order: Order) -> list[str]:
        layout, environ = order.layout, order.environ
        words = [f"--mpi={order.plugin}"] if order.plugin and _PLUGIN_VARIABLE not in environ else []
        words.append(f"--ntasks={layout.ranks}")
        if layout.block:  # else it would spread them evenly
            words.append(f"--distribution=plane={layout.block}")
        if order.ends_on_failure and "SLURM_KILL_BAD_EXIT" not in environ:
            words.append("--kill-on-bad-exit=1")
        # The program was found, and its launcher chosen, in this environment.
        if _withholding(None, environ):
            words.append(self.forwarding([]))
        if not order.in_allocation:
            words += [f"--ntasks-per-node={layout.per_node}"] if layout.per_node else []
            return [*words, f"--nodelist={','.join(layout.counts)}"] if layout.counts else words
        words.append(f"--nodes={len(layout.counts)}")
        # Lightning refuses to run without this, and one that is inherited may not fit.
        if layout.per_node or "SLURM_NTASKS_PER_NODE" in environ:
            words.append(f"--ntasks-per-node={max(layout.counts.values())}")
        if str(len(layout.counts)) != environ.get("SLURM_JOB_NUM_NODES"):
            words.append(f"--nodelist={','.join(layout.counts)}")
        # Slurm 22.05 to 23.02 do not take this from the allocation.
        if asked := whole_number(environ.get("SLURM_CPUS_PER_TASK")):
            words.append(f"--cpus-per-task={min(asked, layout.cpus_per_rank) or 1}")
        # The variable has to go (`rival_variables`), and with it the binding that it implies. See also `unset_for`.
        per_gpu = next(filter(None, map(environ.get, slurm.Slurm.rival_variables)), "")
        if per_gpu and order.kind is ProgramKind.MPI and not {"SLURM_GPU_BIND", "SLURM_TRES_BIND"} & environ.keys():
            words.append(f"--gpu-bind=single:{per_gpu}")
        if layout.exceeds_cpus:
            words.append("--overcommit")
        # A step around this one holds the CPUs. And on one node, a script may start several trainings side by side.
        if self.read_rank(environ) or (order.kind is ProgramKind.TORCH and layout.is_here):
            words.append("--overlap")
        return words

    def variables_for(self, order: Order) -> dict[str, str]:
        """Slurm offers munge, and a PMIx that lacks it complains at length. It authenticates as it would anyway."""
        is_noisy = order.plugin == Starter.PMIX and order.library and order.library.lacks_munge
        return {"PMIX_MCA_psec": "^munge"} if is_noisy else {}

    def overwritten(self, order: Order) -> dict[str, str]:
        """A batch script may have chosen some of its node's GPUs, and each step would get all of them again."""
        granted = whole_number(order.environ.get("SLURM_GPUS_ON_NODE"))
        lists = {name: order.environ[name] for name in _GPU_LISTS if name in order.environ}
        chosen = {name: value for name, value in lists.items() if len(list(filter(None, value.split(",")))) != granted}
        return chosen if granted and order.layout.is_here else {}

    def unset_for(self, order: Order) -> list[str]:
        """--gpus-per-task hides the other tasks' GPUs, and a training program asks for that of its local rank.

        --gpu-bind=none will not do: Slurm 22.05 then no longer says which of the node's GPUs are the job's.
        """
        environ, has_neighbours = order.environ, any(count > 1 for count in order.layout.counts.values())
        if order.kind is not ProgramKind.TORCH or not has_neighbours or "SLURM_GPU_BIND" in environ:
            return []
        return [name for name, sign in _PER_TASK_GPUS.items() if name in environ and sign in environ[name]]

    def binding(self, facts: Facts, environ: Mapping[str, str]) -> Policy:
        return Policy(unknown="" if facts.command.value("cpu-bind") in ("no", "none") else "Slurm")

    def origin(self, environ: Mapping[str, str], above: Sequence[Ancestor]) -> LaunchOrigin:
        port = whole_number(environ.get("SLURM_STEP_LAUNCHER_PORT") or environ.get("SLURM_SRUN_COMM_PORT"))
        return LaunchOrigin(number=port or 0, first_host=host_lists.first(environ.get("SLURM_STEP_NODELIST", "")))

    def read_rank(self, environ: Mapping[str, str]) -> RankInfo | None:
        info, step = super().read_rank(environ), whole_number(environ.get("SLURM_STEP_ID"))
        if not info or step is None or step > slurm.LAST_REAL_STEP:
            return None
        size = info.size or whole_number(environ.get("SLURM_NTASKS"))
        return info._replace(size=size, local_size=_tasks_on_node(environ))

    def node_number(self, environ: Mapping[str, str]) -> int | None:
        return whole_number(environ.get("SLURM_NODEID"))

    def stale_rank(self, environ: Mapping[str, str], rank: Rank, ancestors: Sequence[Ancestor]) -> Rank | None:
        if not rank.launcher and "SLURM_STEP_ID" in environ:
            return Rank(stale="singleton-in-slurm-step", evidence="this is not a task of an srun")
        # SLURM_PTY_PORT is not enough: real tasks inherit it from the shell that ran their srun.
        may_be_shell = rank.launcher == self.name and "SLURM_PTY_PORT" in environ and not rank.info.rank
        if may_be_shell and ancestors and ancestors[0].has_terminal and ancestors[0].name != slurm.Slurm.task_parent:
            return Rank(stale="singleton-in-slurm-step", evidence="this was started from an srun --pty shell")
        return None

    def plugins(self, command: Command, machine: Machine) -> Plugins:
        srun = os.path.abspath(machine.which(command.head.argv[0]))
        path = slurm.configuration(srun, machine)
        listing = machine.output([srun, "--mpi=list"], depends_on=[srun, path])
        default = slurm.setting(path, "MpiDefault", machine).rpartition("/")[2].lower() or "none"
        return Plugins(
            chosen=command.value("mpi") or machine.environ.get(_PLUGIN_VARIABLE, ""),
            default=default if path else "",
            offered=tuple(re.findall(r"^(?:srun:)?\s+(\w+)$", listing, re.MULTILINE)),
        )

    def starter(self, facts: Facts, environ: Mapping[str, str]) -> Starter | None:
        if facts.is_rank:
            is_crays = "PMI_CONTROL_PORT" in environ
            return None if is_crays else _PLUGINS_BY_PROTOCOLS.get(facts.rank.protocols)
        if _CHOOSES_LIBRARY.search(facts.command.value("export") or ""):
            return None  # its tasks may load another library than we have seen, so only they can tell
        plugin = facts.plugins.chosen or environ.get(_PLUGIN_VARIABLE) or facts.plugins.default
        return _PLUGINS.get(plugin.partition("_v")[0])

    def mismatch(self, facts: Facts, library: Library, environ: Mapping[str, str], relaunch: str) -> Mismatch:
        wanted, command = _plugin_for(library), facts.command
        in_allocation = f"in an allocation, use `{relaunch.removeprefix('run: ')}`"
        if facts.is_rank:
            words = ["srun", f"--mpi={wanted}", "-n", str(facts.size or 2), "mpilaunch", *command.argv]
            fix = f"{in_allocation}; or run: {masking.command_line(words)}"
        elif wanted in facts.plugins.offered:
            words, option = list(command.argv), command.option("mpi")
            after_name = len(words) - len(command.head.argv) + 1
            place = occupied(option, command.options) if option else range(after_name, after_name)
            words[place.start : place.stop] = [f"--mpi={wanted}"]
            fix = f"{in_allocation}; or run: {masking.command_line(['mpilaunch', *words])}"
        else:
            fix = f"this srun has no {wanted} plugin; in an allocation, {relaunch}"
        plugin = self.starter(facts, environ)
        message = f"with srun's '{plugin}' plugin, this program's MPI would abort or run as singletons"
        return Mismatch(self.mismatch_rule, message, (f"it loads {library.label}, which needs {wanted}",), fix)

    def trial(self, facts: Facts, *, everywhere: bool) -> TrialLaunch | None:
        if not everywhere or len(facts.programs) > 1:
            return None
        kept = [option for option in facts.command.options if option.name not in _UNTRIED_OPTIONS.split()]
        return TrialLaunch([word for option in kept for word in option.words], facts.size or 0)

    def once_on_each_node(self, facts: Facts, failed_host: str) -> list[str] | None:
        """Outside an allocation, that would be another job, on other nodes."""
        command = facts.command
        if not facts.allocation.id or command.unknown or command.container or command.option("jobid"):
            return None
        if not (place := self._nodes_to_compare(facts, failed_host)):
            return None
        exports = [word for option in command.options if option.name == "export" for word in option.words]
        may_count = facts.environ.keys().isdisjoint(slurm.Slurm.rival_variables)
        size = [*place, *(["--ntasks-per-node=1"] if may_count else []), "--cpus-per-task=1"]
        return [*exports, *size, "--overlap", "--mpi=none", "--cpu-bind=none", "--chdir=/", "--job-name=mpilaunch"]

    def _nodes_to_compare(self, facts: Facts, failed_host: str) -> list[str]:
        """Only nodes that the step has used: a farm of small steps must not each start one on the whole allocation."""
        command, environ = facts.command, facts.environ
        try:
            allocated = host_lists.expand(slurm.Slurm().hosts(environ))
            named = host_lists.expand(command.value("w", "nodelist") or "")
        except ValueError:
            return []
        hosts = [host for host in allocated if failed_host and is_this_host(host, failed_host)]
        hosts = hosts or [host for host in named if host in allocated]
        nodes = command.value("N", "nodes") or str(len(allocated))
        is_narrowed = command.option(*"x exclude r relative F nodefile w nodelist".split())
        if not hosts and nodes == str(len(allocated)) and not is_narrowed:
            # With fewer tasks than nodes, Slurm chooses among them.
            hosts = allocated if (facts.size or len(allocated)) >= len(allocated) else []
        if hosts:
            listed = [] if hosts == allocated else [f"--nodelist={','.join(hosts)}"]
            return [f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", *listed]
        # Variables that it withholds are missing on every node.
        return ["--nodes=1", "--ntasks=1"] if self.withholds_environment(command, environ) else []

    def forwarding(self, names: Sequence[str]) -> str:
        return "--export=ALL"

    def withholds_environment(self, command: Command, environ: Mapping[str, str]) -> str:
        return _withholding(command.option("export"), environ)

    def ends_all_at_first_failure(self, command: Command, environ: Mapping[str, str]) -> bool:
        """As far as that shows: a site can also ask for it in slurm.conf."""
        option = command.option("K", "kill-on-bad-exit")
        return ("".join(option.values) if option else environ.get("SLURM_KILL_BAD_EXIT", "0")) != "0"

    def blocker(self, argv: Sequence[str], machine: Machine) -> Finding | None:
        """A step that waits for its siblings will have its turn. One that waits for the step around it never will."""
        job, step = machine.environ.get("SLURM_JOB_ID"), whole_number(machine.environ.get("SLURM_STEP_ID"))
        if not job or step is None or step > slurm.LAST_REAL_STEP or "SLURM_OVERLAP" in machine.environ:
            return None
        if any(word.startswith(("--overlap", "--jobid", "--external-launcher")) for word in argv):
            return None
        listing = machine.output([machine.which("scontrol"), "--oneliner", "show", "step", job], depends_on=None)
        states = re.findall(r"^StepId=\S+?\.(\w+) .*?State=(\w+)", listing, re.MULTILINE)
        running = {name for name, state in states if name.isdigit() and state == "RUNNING"}
        if running != {str(step)}:
            return None
        message = f"an srun inside step {job}.{step} waits for the CPUs or the memory that this very step holds"
        return finding("slurm-step-waits", Severity.WARNING, message, shortened(masking.command_line(argv), 120))

    def repair(self, plan: Draft, facts: Facts) -> None:
        used = [
            program.library
            for program in facts.programs
            if program.library and (program.use is MpiUse.CERTAIN or facts.expect)
        ]
        # Where the site's default is unknown, naming the right plugin does no harm.
        is_unset = not facts.is_rank and not (facts.plugins.chosen or facts.plugins.default)
        starter = Starter.NONE if is_unset else self.starter(facts, plan.environ)
        cut_off = [library for library in used if mpi.works(library, starter, plan.environ) is False]
        if facts.is_rank:
            if facts.size == 1 and any(library.vendor == OpenMpi.name for library in cut_off):
                for name in self.task_variables:
                    plan.set(name, None, "a single task is a singleton", "singleton-in-slurm-step")
            return
        wanted = {_plugin_for(library) for library in cut_off}
        if not facts.plugins.chosen and cut_off == used and len(wanted) == 1 and wanted <= set(facts.plugins.offered):
            plan.set(_PLUGIN_VARIABLE, wanted.pop(), f"{used[0].label} needs it", "srun-pmi-mismatch", local=True)

    def lookup_obstacle(self, command: Command, environ: Mapping[str, str]) -> str:
        variables = [name for name in ("SLURM_BCAST", "SRUN_CONTAINER", "SRUN_MULTI_PROG") if name in environ]
        return super().lookup_obstacle(command, environ) or first(variables)

    def options_for_wrapped(self, command: Command, program: Program, environ: Mapping[str, str]) -> list[str]:
        """Slurm names a new job after its program, which would now be bash."""
        if command.option("J", "job-name") or "SLURM_JOB_NAME" in environ:
            return []
        return [f"--job-name={os.path.basename(command.argv[program.at])}"]


def _withholding(option: ParsedOption | None, environ: Mapping[str, str]) -> str:
    """`sbatch --export=NONE` leaves a variable behind, and every srun in the job obeys it."""
    if option:
        name, value = "--export", "".join(option.values)
    else:
        name = "SRUN_EXPORT_ENV" if "SRUN_EXPORT_ENV" in environ else "SLURM_EXPORT_ENV"
        value = environ.get(name, "ALL")
    listed = [word.partition("=")[0] for word in value.split(",")]
    return "" if "ALL" in map(str.upper, listed) else f"{name}={','.join(listed)}"


def _plugin_for(library: Library) -> str:
    return str(mpi.get(library.vendor).starters[0])


def _tasks_on_node(environ: Mapping[str, str]) -> int | None:
    node = whole_number(environ.get("SLURM_NODEID")) or 0
    tasks = slurm.per_node(environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return tasks[node] if node < len(tasks) else None
