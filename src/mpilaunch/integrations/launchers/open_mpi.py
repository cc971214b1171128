"""Open MPI's launchers: ORTE in version 4, PRRTE in version 5, and prun, which submits to a running DVM."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from mpilaunch.integrations import remote_start
from mpilaunch.integrations.end_report import EndReport
from mpilaunch.integrations.launchers import open_mpi_placement
from mpilaunch.integrations.launchers.base import (
    Edits,
    Forwarding,
    Launcher,
    LaunchOrigin,
    Logins,
    RankVariables,
    TrialLaunch,
)
from mpilaunch.integrations.launchers.mpirun import Mpirun
from mpilaunch.integrations.machine import Machine, is_this_host
from mpilaunch.integrations.mpi import mca, mca_sources
from mpilaunch.integrations.mpi.base import Starter
from mpilaunch.integrations.syntax import Style, Syntax
from mpilaunch.model.enums import Reach, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import SHM, Node
from mpilaunch.model.plan import Draft
from mpilaunch.model.program import ParsedOption
from mpilaunch.model.rank import Ancestor, Rank
from mpilaunch.model.start import Layout, Order, Policy

# Open MPI 4.0 and 4.1. In a cluster, each letter takes its values from the following words: -nx 2 A=B.
ORTE = Syntax(
    switches="""V d q s v allow-run-as-root bind-to-core bind-to-socket bycore bynode byslot continuous crdebug debug
        debug-daemons debug-daemons-file debug-devel disable-recovery display-allocation display-devel-allocation
        display-devel-map display-diffable-map display-map display-topo do-not-launch do-not-resolve dvm
        enable-instant-on-support enable-recovery fwd-mpirun-port get-stack-traces index-argv-by-rank
        leave-session-attached merge-stderr-to-stdout nolocal nooversubscribe noprefix novm output-proctable
        oversubscribe pernode preload-binary quiet report-bindings report-child-jobs-separately
        report-state-on-timeout set-cwd-to-session-dir show-progress tag-output timestamp-output tv use-hwthread-cpus
        use-regexp verbose version xml""",
    values="""H N c h n x am app bind-to cartofile cf cpu-list cpu-set cpus-per-proc cpus-per-rank debugger
        default-hostfile help hnp host hostfile launch-agent machinefile map-by max-restarts max-vm-size np npernode
        npersocket ompi-server output-filename path personality ppr prefix preload-files rank-by rankfile
        report-events report-pid report-uri rf sstore-load stdin timeout tune wd wdir xml-file xterm""",
    pairs="mca gmca",
    style=Style(any_dashes=True, clusters=True, equals=False),
)

# PRRTE 3.0, 4.1 and the development branch.
_PRRTE_SWITCHES = """V p s v allow-run-as-root bind-to-core bycore bynode byslot continuous debug disable-recovery
    display-allocation display-devel-allocation display-devel-map display-map do-not-launch enable-recovery
    get-stack-traces merge-stderr-to-stdout no-aggregate-help no-app-prefix nolocal nooversubscribe oversubscribe
    parsable parseable pernode preload-binary report-bindings report-child-jobs-separately report-state-on-timeout
    set-cwd-to-session-dir show-progress stop-in-init stop-on-exec tag-output timestamp-output use-hwthread-cpus
    verbose version xml"""
_PRRTE_VALUES = """H N c n x activate add-host add-hostfile alloc-id alloc-refid app app-pmix-prefix bind-to bindto
    cpu-list cpu-set cpus-per-proc cpus-per-rank display forward-signals gpu-support host hostfile machinefile map-by
    mapby max-restarts memory-alloc-kinds np npernode npersocket output output-directory output-filename path
    personality ppr preload-files pset rank-by rankby rankfile report-pid report-uri rtos runtime-options session-id
    set-env spawn-timeout stdin timeout tune unset-env wd wdir xterm"""
_PRRTE_PAIRS = "mca pmixmca prtemca append-env prepend-env"
_PRRTE_OPTIONAL = "h help fwd-environment output-proctable stop-in-app"

# Open MPI 5's mpirun, and prterun. mpirun reads -name as --name, so it has no clusters and no -n4; prterun has both,
# and here they are unknown.
PRTE = Syntax(
    switches=_PRRTE_SWITCHES
    + """ daemonize debug-daemons debug-daemons-file display-comm display-comm-finalize hetero-nodes
        leave-session-attached noprefix set-sid soft system-server test-suicide uniform-nodes""",
    values=_PRRTE_VALUES
    + """ am arch default-hostfile dvm file initial-errhandler keepalive launch-agent max-vm-size pmix-prefix
        prefix stream-buffering tmpdir with-ft""",
    pairs=_PRRTE_PAIRS + " gmca omca gomca",
    optional=_PRRTE_OPTIONAL,
    # mpirun gives display-topo a value and prterun does not. amca is declared with one value, and takes two.
    unreadable="amca display-topo",
    style=Style(any_dashes=True, abbreviates=True),
)

PRUN = Syntax(
    switches=_PRRTE_SWITCHES + " display-topo do-not-connect system-server-first system-server-only",
    values=_PRRTE_VALUES + " dvm-uri namespace num-connect-retries pid wait-to-connect",
    pairs=_PRRTE_PAIRS,
    optional=_PRRTE_OPTIONAL,
    one_dash="np",
)

_DEFAULT_HOSTS = [f"{side}_default_{name}" for side in ("orte", "prte") for name in ("hostfile", "dash_host")]
_HOST_PARAMETER = re.compile(r"hostfile|dash_host|rank_?file")
# A parameter of the run-time system may lead to other hosts, unless it is known not to.
_RUNTIME_PARAMETER = re.compile(r"(?:orte|prte|ras|rmaps|plm)(?:_|$)|mapby")
_HARMLESS_PARAMETER = re.compile(
    r"plm$|plm_(?:rsh|ssh|slurm)_|oversubscribe|_policy$|mapby|tmpdir|session_dir|_agent$|_if_(?:in|ex)clude$"
    r"|verbose|debug|help|quiet|silence|abort|_output|report|display|default_slots|hwthread"
)
_POLICY_WITH_HOSTS = re.compile(r"file|seq", re.IGNORECASE)
_VARIABLE_OPTIONS = "x set-env unset-env append-env prepend-env"
_BINDING_POLICY = "hwloc_base_binding_policy"
_BOUND_TO_CORES = 2  # it binds this many ranks, or fewer, to one core each
_SLOT_OPTIONS = "oversubscribe use-hwthread-cpus map-by mapby"
_SLOT_SETTINGS = ("rmaps_", "hwthread", "hostfile", "default_slots", "HWLOC_XML", "HWLOC_SYN")
_RESTARTS = r"(?i)max[-_]restarts|autorestart"  # Open MPI 5 takes its runtime options in any case
_SURVIVAL = (
    r"(?i)enable[-_]recovery|continuous|recoverable|with-ft|ft-mpi|mpi_ft_enable|abort_on_non_zero_status"
    r"|error-nonzero|error_non_zero_exit|allowed_exit_without_sync"
)
_WHO = r"process rank (?P<rank>\d+) with PID \d+ on node (?P<host>\S+)"
_END_REPORTS = (
    EndReport("process rank", "pid", rf"{_WHO} exited on signal (?P<signal>\d+)"),
    EndReport("process rank", "pid", rf"exited due to {_WHO} calling", act="called MPI_Abort"),
    EndReport("process rank", "pid", rf"exited due to {_WHO} exiting", act="left without MPI_Finalize"),
    EndReport(
        "Process name:",
        "name",
        "The first process to do so|Process name:",
        fields=(
            r"Process name: +\[(?:\[\d+,\d+\]|[\w@.-]+),(?P<rank>\d+)\](?: +Exit code: +(?P<status>\d+))?",
            r"^\s*Exit code: +(?P<status>\d+)",
        ),
    ),
)


class OpenMpiRanks(Launcher):
    """Both versions give their ranks the same variables."""

    name = "openmpi"
    title = "Open MPI's mpirun"
    kills_at_once = False
    timeout_statuses = (110, 241)  # ETIMEDOUT; and version 5 may pass on its own TERM as -15
    daemon_uses_read = True
    own_starter = Starter.OPEN_MPI
    rank_variables = RankVariables.beginning("OMPI_COMM_WORLD_")
    # Version 4's namespace has 16 bits that tell one mpirun from another. Its key for the fabric is random.
    job_variables = ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")
    node_variables = ("PMIX_SERVER_TMPDIR",)
    ranks_lead_sessions = False
    kills_ranks_on_term = True
    restart_settings, survival_settings = _RESTARTS, _SURVIVAL
    rank_details = ("OMPI_MCA_orte_base_applied_binding",)
    identity_signs = ("OMPI_UNIVERSE_SIZE",)
    identity_prefixes = ("OMPI_COMM_WORLD_", "OMPI_WORLD_", "OMPI_MCA_ess_base_", "OMPI_MCA_orte_ess_")
    identity_variables = tuple(
        """PRTE_LAUNCHED ORTE_SCHIZO_DETECTION OMPI_UNIVERSE_SIZE OMPI_APP_CTX_NUM_PROCS OMPI_NUM_APP_CTX
        OMPI_FIRST_RANKS OMPI_FILE_LOCATION OMPI_COMMAND OMPI_ARGV OMPI_MCA_ess OMPI_MCA_pmix OMPI_MCA_num_procs
        OMPI_MCA_initial_wdir OMPI_MCA_mpi_oversubscribe OMPI_MCA_orte_hnp_uri OMPI_MCA_orte_local_daemon_uri
        OMPI_MCA_orte_launch OMPI_MCA_orte_app_num OMPI_MCA_orte_num_nodes OMPI_MCA_orte_precondition_transports
        OMPI_MCA_orte_bound_at_launch OMPI_MCA_orte_tmpdir_base OMPI_MCA_orte_top_session_dir
        OMPI_MCA_orte_jobfam_session_dir""".split()
    )

    def origin(self, environ: Mapping[str, str], above: Sequence[Ancestor]) -> LaunchOrigin:
        in_version_4 = re.search(r"tcp://([\d.]+)[\d.,]*:(\d+)", environ.get("OMPI_MCA_orte_hnp_uri", ""))
        in_version_5 = re.fullmatch(r"\w+-(.+)-(\d+)@\d+", environ.get("PMIX_NAMESPACE", ""))
        found = in_version_4 or in_version_5
        return LaunchOrigin(found[1], int(found[2])) if found else LaunchOrigin()

    def stale_rank(self, environ: Mapping[str, str], rank: Rank, ancestors: Sequence[Ancestor]) -> Rank | None:
        # MPI_Init of a version 4 singleton puts a rank's variables in its environment.
        if rank.launcher in ("", "pmix") and environ.get("OMPI_MCA_ess") == "singleton" and "PMIX_RANK" in environ:
            return Rank(stale="nested-mpi-env", evidence="an Open MPI singleton started this process")
        return None


class OpenMpirun(Mpirun):
    title = "Open MPI's mpirun"
    own_starter = Starter.OPEN_MPI
    wraps_ranks = True
    gives_session_directories = True
    one_launch_variables = ("_launch_agent",)
    death_pipe_options = ("--singleton-died-pipe", "--keepalive")
    link_arguments = ("orte_hnp_uri", "prte_hnp_uri")

    size_options = "n np c"
    host_options = """H host hostfile machinefile default-hostfile add-host add-hostfile activate rankfile rf nolocal
        hnp dvm"""
    host_list_options = "H host"
    host_file_options = "hostfile machinefile"
    counting_options = "N npernode npersocket pernode ppr map-by mapby cpus-per-proc cpus-per-rank use-hwthread-cpus"
    forwards_environment = False
    carrier = "OMPI_MPILAUNCH_SECRETS"  # it sends whatever has that prefix to the ranks, over its own connections
    published_prefixes = (*mca.PREFIXES, "PMIX_MCA_")
    program_file_options = "app"
    own_lookup_options = "s preload-binary path set-cwd-to-session-dir index-argv-by-rank debug debugger tv"
    export_options = "x set-env"
    setting_options = "mca gmca omca gomca prtemca pmixmca x set-env append-env prepend-env tune am"
    start_up_options = """mca gmca omca gomca prtemca pmixmca x set-env unset-env append-env prepend-env tune am amca
        allow-run-as-root prefix noprefix pmix-prefix path wd wdir tmpdir personality oversubscribe use-hwthread-cpus"""
    remote_options = "launch-agent"
    one_per_node = ("--map-by", "ppr:1:node", "--bind-to", "none")
    binding_options = """map-by mapby bind-to bindto bind-to-core bind-to-socket cpu-list cpu-set cpus-per-proc
        cpus-per-rank rankfile rf"""
    harmless_options = """N npernode npersocket pernode ppr rank-by rankby bycore bynode byslot nooversubscribe timeout
        report-bindings display display-allocation display-devel-allocation display-devel-map display-map show-progress
        merge-stderr-to-stdout output output-directory output-filename tag-output timestamp-output xml xml-file xterm
        stdin stream-buffering report-pid report-uri report-state-on-timeout get-stack-traces q quiet v verbose"""

    agent_variable = ""
    daemon = ""
    crowded_binding = ""  # its default binding, in a form that allows more ranks than cores
    without_default_hosts: tuple[str, ...] = ()
    end_reports = _END_REPORTS

    def reach(self, facts: Facts, machine: Machine) -> Reach:
        if self.names_other_hosts(facts.command, machine.hostname) or facts.has_other_nodes:
            return Reach.OTHER_NODES
        named = {
            name: parameter.value for name, parameter in facts.parameters.items() if parameter.value not in ("", "none")
        }
        if not _has_default_hosts(facts):
            named = {name: value for name, value in named.items() if name not in _DEFAULT_HOSTS}
        if any(map(_HOST_PARAMETER.search, named)):
            return Reach.OTHER_NODES
        policies = [value for name, value in named.items() if name.endswith(("mapping_policy", "mapby"))]
        policies.append(facts.command.value("map-by", "mapby"))
        is_unknown = (
            mca.UNREAD in facts.parameters
            or facts.command.option("app")
            or any(map(_POLICY_WITH_HOSTS.search, policies))
            or any(_RUNTIME_PARAMETER.match(name) and not _HARMLESS_PARAMETER.search(name) for name in named)
        )
        return Reach.UNKNOWN if is_unknown else Reach.HERE

    def fills_allocation(self, facts: Facts) -> bool:
        has_policy = any(name.startswith(("rmaps_", "ras")) or "slots" in name for name in facts.parameters)
        return super().fills_allocation(facts) and not has_policy

    def can_start(self, layout: Layout) -> bool:
        return True

    def options_for(self, order: Order) -> list[str]:
        return open_mpi_placement.options_for(order, self.crowded_binding)

    def offers_other_nodes(self, environ: Mapping[str, str]) -> bool:
        return any(value not in ("", "none") and self.leads_off_node(name) for name, value in environ.items())

    def leads_off_node(self, variable: str) -> bool:
        return variable.startswith(mca.PREFIXES) and bool(_HOST_PARAMETER.search(variable))

    def is_about_other_hosts(self, option: ParsedOption) -> bool:
        is_parameter = option.name in mca_sources.FLAGS and _HOST_PARAMETER.search(option.values[0])
        return bool(is_parameter) or super().is_about_other_hosts(option)

    def trial(self, facts: Facts, *, everywhere: bool) -> TrialLaunch:
        trial = super().trial(facts, everywhere=everywhere)
        added: list[str] = []
        if _has_default_hosts(facts) and not everywhere:
            added += self.without_default_hosts
        # The user's placement is left out, and may be there because the default one fails.
        if facts.command.option(*self.binding_options.split()) and not everywhere:
            added += ["--bind-to", "none"]
        return trial._replace(options=added + trial.options)

    def forwarding(self, names: Sequence[str]) -> str:
        return " ".join(f"-x {name}" for name in names)

    def inspect_node(self, facts: Facts, node: Node, machine: Machine) -> Node:
        path = machine.real_path(machine.which(facts.command.head.argv[0]))
        return node._replace(launcher_prefix=os.path.dirname(os.path.dirname(path)))

    def check(self, facts: Facts, node: Node, environ: Mapping[str, str]) -> Iterator[Finding]:
        ranks, cores, command = facts.command.ranks or 0, node.cpus.cores, facts.command
        settings = " ".join([*facts.parameters, *environ])
        has_slots = (
            any(word in settings for word in _SLOT_SETTINGS)
            or facts.allocation.id
            or command.option(*_SLOT_OPTIONS.split(), *self.host_options.split())
        )
        if 0 < cores < ranks and facts.is_confined and not has_slots:
            message = f"{ranks} ranks are asked for, and this node has {cores} cores"
            yield finding("not-enough-slots", Severity.WARNING, message)
        has_interface = any("_if_" in name for name in facts.parameters) or any("tcp_if_" in name for name in environ)
        if node.bridges and facts.spans_nodes and not (has_interface or node.has_fabric or command.unknown):
            fix = f"add: --mca btl_tcp_if_exclude {','.join(['lo', *node.bridges])}"
            message = f"ranks may try to reach other nodes through {', '.join(node.bridges)}"
            yield finding("wrong-interface", Severity.WARNING, message, fix=fix)

    def places_ranks(self, plan: Draft, facts: Facts) -> bool:
        policies = (_BINDING_POLICY, "rmaps_base_mapping_policy")
        return super().places_ranks(plan, facts) or not all(mca.is_free(plan, facts, name) for name in policies)

    def binds_to_one_core(self, ranks: int) -> bool:
        return ranks <= _BOUND_TO_CORES

    def unbind(self, plan: Draft, facts: Facts, reason: str, origin: str) -> None:
        mca.put(plan, facts, _BINDING_POLICY, "none", reason, origin, local=True)

    def wrap_daemons(self, plan: Draft, facts: Facts, forwarding: Forwarding) -> bool:
        """mpilaunch becomes the launch agent, and starts the user's own agent if there is one."""
        flags = [option for option in facts.command.options if _names_agent(option)]
        theirs = flags[-1].values[-1] if flags else mca.current(plan, facts, "orte_launch_agent") or self.daemon
        # Other schedulers start the agent in ways that have not been tried.
        is_untried = facts.allocation.scheduler not in ("", "slurm")
        if is_untried or mca.UNREAD in facts.parameters or not remote_start.is_plain(re.sub("[ =]", "", theirs)):
            return False
        helper = os.path.join(facts.injected, "agent.sh")
        agent = f"{remote_start.for_shell_or_splitting(facts.wrapper, forwarding.payload, helper)} {theirs}"
        plan.set(self.agent_variable, agent, forwarding.reason, forwarding.origin, local=True)
        forwarding.dropped.extend(flags)
        return True

    def forward_by_name(self, plan: Draft, facts: Facts, names: Sequence[str]) -> tuple[Edits, list[str]]:
        command = facts.command
        first_option = len(command.argv) - len(command.head.argv) + 1
        # After `env -i`, -x would complain of a missing variable.
        if any(
            re.fullmatch(r"-[a-z]*i[a-z]*|--ignore-e.*|--unset=.*|-u.+|-", word) for word in command.argv[:first_option]
        ):
            return {}, []
        # Version 4 refuses -x beside that parameter.
        if mca.UNREAD in facts.parameters or mca.current(plan, facts, "mca_base_env_list") is not None:
            return {}, []
        options = [option for option in command.options if option.name in _VARIABLE_OPTIONS.split()]
        users = {option.values[0].partition("=")[0].rstrip("*") for option in options}
        settled = [name for name in names if name in users or name.startswith("OMPI_")]
        # Version 5 takes the first word that equals the program's name for the program.
        added = [name for name in names if name not in settled and name.isidentifier() and name not in command.argv]
        # Each program has its own list.
        places = [
            first_option,
            *(program.at - (command.argv[program.at - 1] == "--") for program in command.programs[1:]),
        ]
        words = [word for name in added for word in ("-x", name)]
        return {(at, at): words for at in places}, settled + added

    def without_parameters(self, daemon_argv: Sequence[str], values: Sequence[str]) -> list[str]:
        words = list(daemon_argv)
        for at in reversed(range(len(words) - 2)):
            if words[at].lstrip("-") in mca_sources.FLAGS and "".join(words[at + 2 : at + 3]) in values:
                del words[at : at + 3]
        return words


class Orte(OpenMpirun):
    name = "orterun"
    commands = ("mpirun", "mpiexec", "orterun", "mpirun.openmpi", "mpiexec.openmpi")
    syntax = ORTE
    real_name = "orte"
    companion = daemon = "orted"
    process_names = (*Mpirun.process_names, "orterun")
    daemon_names = ("orted", "orte-dvm", "orte-server")
    hanging_daemons = ("orted",)
    agent_variable = "OMPI_MCA_orte_launch_agent"
    without_default_hosts = ("--mca", "orte_default_hostfile", "none")

    def logins(self, facts: Facts, machine: Machine) -> Logins | None:
        found = super().logins(facts, machine)
        has_prefix = facts.command.option("prefix") or facts.command.head.argv[0].startswith("/")
        return found._replace(searches_path=not has_prefix) if found else None

    def first_host(self, facts: Facts, machine: Machine) -> str:
        """It begins with its own node, wherever that stands in the list."""
        has_own = any(is_this_host(host, machine.hostname) for host in self.hosts(facts, machine))
        return machine.hostname if has_own else super().first_host(facts, machine)

    def binding(self, facts: Facts, environ: Mapping[str, str]) -> Policy:
        return open_mpi_placement.binding(facts, open_mpi_placement.default_of_version_4(facts))

    def check(self, facts: Facts, node: Node, environ: Mapping[str, str]) -> Iterator[Finding]:
        yield from super().check(facts, node, environ)
        if facts.disks[SHM].missing:
            message = f"without {SHM}, Open MPI 4 may complain as the job ends"
            yield finding("vader-unlink-warning", Severity.INFO, message)


class Prte(OpenMpirun):
    name = "prterun"
    commands = ("mpirun", "mpiexec", "prterun", "mpirun.openmpi", "mpiexec.openmpi")
    syntax = PRTE
    real_name = "prte"
    companion = daemon = inner_daemon = "prted"
    process_names = (*Mpirun.process_names, "prterun")
    daemon_names = ("prte", "prted")
    crowded_binding = "core:overload-allowed"
    agent_variable = "PRTE_MCA_prte_launch_agent"
    without_default_hosts = ("--prtemca", "prte_default_hostfile", "none")

    def binding(self, facts: Facts, environ: Mapping[str, str]) -> Policy:
        return open_mpi_placement.binding(facts, open_mpi_placement.default_of_version_5(facts))


class Prun(Launcher):
    name = title = "prun"
    commands = ("prun",)
    syntax = PRUN
    size_options = "n np c"
    program_file_options = "app"
    separates_programs = True
    is_remote = True


def _has_default_hosts(facts: Facts) -> bool:
    """Whether parameters name hosts for an mpirun that is given none. An allocation overrules them."""
    values = [facts.parameters[name].value for name in _DEFAULT_HOSTS if name in facts.parameters]
    return any(values) and "none" not in values and not facts.allocation.id


def _names_agent(option: ParsedOption) -> bool:
    is_parameter = option.name in mca_sources.FLAGS and option.values[0].endswith("launch_agent")
    return is_parameter or option.name == "launch-agent"
