"""Hydra, the mpiexec of MPICH and of Intel MPI."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from mpilaunch.integrations import remote_start
from mpilaunch.integrations.end_report import EndReport
from mpilaunch.integrations.launchers.base import Edits, Forwarding, LaunchOrigin, RankVariables
from mpilaunch.integrations.launchers.mpirun import Mpirun
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.mpi.base import Starter
from mpilaunch.integrations.mpi.intel import IntelMpi
from mpilaunch.integrations.syntax import Style, Syntax, occupied
from mpilaunch.model.enums import Reach
from mpilaunch.model.facts import Facts
from mpilaunch.model.leftovers import Segment
from mpilaunch.model.plan import Draft
from mpilaunch.model.program import Command
from mpilaunch.model.rank import Ancestor
from mpilaunch.model.start import Layout, Order, Policy, Unit
from mpilaunch.text import whole_number

# MPICH 4.0 to 5.0 and the development branch, and Intel MPI 2021.19. MPICH ignores case, so its -N is -n.
HYDRA = Syntax(
    switches="""V h l v dac debug disable-auto-cleanup disable-hostname-propagation disable-x enable-auto-cleanup
        enable-hostname-propagation enable-x envall envnone genvall genvnone help hybrid-hosts info pmi-port
        prepend-rank print-all-exitcodes profile report-bindings skip-launch-node verbose version
        aps gdb ilp64 mps noconf nolocal ordered-output pmi-aggregate pmi-noaggregate prefork prepend-timestamp
        print-rank-map prot rr silent-abort trace-collectives trace-pt2pt tv""",
    values="""f g n r s bind-to binding bootstrap bootstrap-exec configfile demux envlist errfile errfile-pattern
        genvlist gpu-subdevs-per-proc gpus-per-proc host hostfile hostlist hosts iface launcher launcher-exec
        localhost machine machinefile machinelist machines map-by membind memory-alloc-kinds nameserver np
        order-nodes outfile outfile-pattern output-from ppn prepend-pattern rankmap rmk topolib usize wdir
        bootstrap-exec-args branch-count cpu-bind envexcl gdb-args gdba genvexcl gpath grr gtool gtoolfile gwdir
        hosts-group path perhost pmi-connect rsh tmpdir tree-width tune tva use-app-topology""",
    pairs="env genv",
    # Intel's tracing options take the next word only if it names a library. pmi-args is internal and takes four.
    unreadable="trace trace-imbalance check check-mpi pmi-args",
    style=Style(any_dashes=True, any_case=True, separator=False, assignments=True),
)

_HOST_VARIABLES = ("HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "I_MPI_HYDRA_HOSTS_GROUP")
# These say how daemons are started, not where. Slurm 23.11 and later sets some in every allocation.
_BOOTSTRAP_VARIABLE = re.compile(r"(?:I_MPI_)?HYDRA_(?:BOOTSTRAP|LAUNCHER)")
# Any other variable of Hydra's may lead to other hosts, unless it is known not to.
_OWN_VARIABLE = re.compile(r"(?:I_MPI_)?HYDRA_|I_MPI_YARN|QSUB_NODEINF|NB_PARALLEL_JOB_HOSTS")
_HARMLESS_VARIABLE = re.compile(r"_(?:DEBUG|IFACE|BINDING|ENV|TOPOLIB|TOPO_DEBUG|DEMUX|BSTRAP_\w+)$")
_LAUNCHER_CHOICES = ("HYDRA_LAUNCHER", "HYDRA_LAUNCHER_EXEC", "HYDRA_BOOTSTRAP", "HYDRA_BOOTSTRAP_EXEC", "HYDRA_RMK")
_UNITS = {"none": Unit.NONE, "hwthread": Unit.THREAD, "core": Unit.CORE, "numa": Unit.NUMA, "socket": Unit.PACKAGE}
_EXTRA_ARGUMENTS = "HYDRA_LAUNCHER_EXTRA_ARGS"
_END_REPORTS = (
    EndReport(
        "BAD TERMINATION",
        "termination",
        "BAD TERMINATION OF ONE OF",
        fields=(
            r"=\s+(?:RANK (?P<rank>\d+) )?PID \d+ RUNNING AT (?P<host>\S+)",
            r"=\s+(?:KILLED BY SIGNAL: (?P<signal>\d+)|EXIT (?:CODE|STATUS): (?P<status>\d+))",
        ),
        last_word=r"EXIT STRING: .*\(signal (?P<signal>\d+)\)",
        status_may_be_signal=True,  # its exit code is that of all ranks together
    ),
)


class Hydra(Mpirun):
    name = "hydra"
    title = "Hydra"
    commands = ("mpirun", "mpiexec", "mpiexec.hydra", "mpirun.mpich", "mpiexec.mpich")
    syntax = HYDRA
    real_name = "hydra"
    companion = "hydra_pmi_proxy"
    own_starter = Starter.HYDRA
    wraps_ranks = True
    variable_prefixes = ("HYDRA_", "MPIEXEC_")
    one_launch_variables = ("_EXTRA_ARGS",)

    size_options = "n np"
    host_options = """f hostfile machinefile host hosts hostlist machine machines machinelist hosts-group nolocal
        skip-launch-node"""
    host_list_options = "host hosts hostlist machine machines machinelist"
    host_file_options = "f hostfile machinefile"
    counting_options = "ppn perhost grr rr"
    program_file_options = "configfile"
    own_lookup_options = "path gpath gtool gtoolfile gdb gdba tv tva aps mps"
    export_options = "env genv"
    setting_options = "env genv iface localhost"
    start_up_options = """env genv envlist genvlist envnone genvnone envall genvall envexcl genvexcl path gpath wdir
        gwdir tmpdir iface localhost pmi-port topolib demux"""
    remote_options = "launcher launcher-exec bootstrap bootstrap-exec bootstrap-exec-args r rsh rmk"
    one_per_node = ("-ppn", "1")
    binding_options = "bind-to binding map-by membind cpu-bind"
    harmless_options = """ppn perhost grr rr rankmap order-nodes report-bindings l prepend-rank prepend-pattern
        prepend-timestamp outfile outfile-pattern errfile errfile-pattern output-from ordered-output usize
        print-all-exitcodes print-rank-map disable-auto-cleanup s v verbose"""

    rank_variables = RankVariables("MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    identity_variables = ("MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    rank_details = ("I_MPI_PIN_INFO",)
    identity_prefixes = ("HYDI_", "HYDRA_BSTRAP_")
    rank_parents = daemon_names = ("hydra_pmi_proxy",)  # it exports no job id
    ranks_need_exec = True  # with a parent in between, a rank's status can turn into 9
    # Its proxy acts only on a signal, or on the loss of a PMI connection that has been used (pmip.c, pmip_cb.c).
    ignores_exit_status = True
    daemon_uses_read = True
    abort_request = "cmd=abort exitcode={status}\n"
    link_arguments = ("--control-port", "--usize")
    local_daemon_variables = ("HYDI_CONTROL_FD", "HYDRA_BSTRAP_UPSTREAM_FD")
    segments = (Segment("Hydra", r"hydra_hwloc_xmlfile_[A-Za-z0-9]{6}", directory="/tmp"),)  # whatever TMPDIR says
    survival_settings = (
        r"(?i)-disable-auto-cleanup|-dac\b|I_MPI_FAULT_CONTINUE=|MPIR_CVAR_ENABLE_FT=|-configfile|HYDRA_CONFIG_FILE="
    )
    end_reports = _END_REPORTS

    def reach(self, facts: Facts, machine: Machine) -> Reach:
        if self.names_other_hosts(facts.command, machine.hostname) or facts.has_other_nodes:
            return Reach.OTHER_NODES
        is_unknown = (
            facts.command.option("configfile", "rmk")
            or any(map(_is_unknown_variable, machine.environ))
            or _has_option_file(facts.command, machine)
        )
        return Reach.UNKNOWN if is_unknown else Reach.HERE

    def can_start(self, layout: Layout) -> bool:
        return True

    def options_for(self, order: Order) -> list[str]:
        layout = order.layout
        words = ["-n", str(layout.ranks)]
        if layout.is_as_allocated or (layout.is_here and not order.in_allocation):
            return words
        if layout.per_node:
            return [*words, "-ppn", str(layout.per_node), "-hosts", ",".join(layout.counts)]
        if order.library and order.library.vendor == IntelMpi.name:  # it ignores the numbers in a list of hosts
            each_rank = [host for host, count in layout.counts.items() for _ in range(count)]
            return [*words, "-ppn", "1", "-hosts", ",".join(each_rank)]
        return [*words, "-hosts", ",".join(f"{host}:{count}" for host, count in layout.counts.items())]

    def binding(self, facts: Facts, environ: Mapping[str, str]) -> Policy:
        if any(library.vendor == IntelMpi.name for library in facts.libraries):
            return Policy(unknown="Intel MPI")
        other = facts.command.option("map-by", "cpu-bind")
        chosen = facts.command.value("bind-to", "binding") or environ.get("HYDRA_BINDING", "none")
        if other or chosen not in _UNITS:
            return Policy(unknown=" ".join(other.words) if other else f"-bind-to {chosen}")
        return Policy(_UNITS[chosen], _UNITS[chosen])

    def origin(self, environ: Mapping[str, str], above: Sequence[Ancestor]) -> LaunchOrigin:
        host, _, port = "".join(_control_ports(above[0] if above else None)).rpartition(":")
        return LaunchOrigin(host, whole_number(port) or 0)

    def offers_other_nodes(self, environ: Mapping[str, str]) -> bool:
        return any(map(environ.get, _HOST_VARIABLES))

    def leads_off_node(self, variable: str) -> bool:
        return _is_unknown_variable(variable) or bool(_BOOTSTRAP_VARIABLE.match(variable))

    def job_key(self, environ: Mapping[str, str], parent: Ancestor | None) -> list[str]:
        """Every proxy is told where mpiexec listens. Intel's are not, but their ranks have a namespace."""
        return _control_ports(parent) or [environ.get("PMIX_NAMESPACE", "") or environ.get("I_MPI_HYDRA_UUID", "")]

    def forwarding(self, names: Sequence[str]) -> str:
        return " ".join(f'-genv {name} "${name}"' for name in names)

    def needs_host_address(self, facts: Facts) -> bool:
        return facts.spans_nodes

    def is_given_address(self, command: Command, environ: Mapping[str, str]) -> bool:
        return bool(command.option("iface", "localhost"))

    def admit_carrier(self, command: Command, environ: Mapping[str, str]) -> Edits:
        edits: Edits = {}
        for option in command.options:
            if option.name in ("genvnone", "envnone", "genvlist", "envlist"):
                span = occupied(option, command.options)
                listed = ",".join([*option.values, self.carrier])
                edits[span.start, span.stop] = [f"-{option.name.replace('none', 'list')}", listed]
        variables = {**environ, **dict(command.head.variables)}
        if variables.get("HYDRA_ENV", "all") != "all" and not command.option("genvnone", "genvlist", "genvall"):
            first_option = len(command.argv) - len(command.head.argv) + 1
            edits[first_option, first_option] = ["-genvlist", self.carrier]
        return edits

    def wrap_daemons(self, plan: Draft, facts: Facts, forwarding: Forwarding) -> bool:
        """Slurm kills all that is left the moment its task ends, so the task has to be mpilaunch, not the proxy."""
        variables = plan.environ | dict(facts.command.head.variables)
        # Hydra would give these words to ssh just the same, so it must be certain to use srun.
        is_certain = (
            facts.spans_nodes
            and not facts.command.option(*self.remote_options.split())
            and all(variables.get(name, "slurm") == "slurm" for name in _LAUNCHER_CHOICES)
            and {"SLURM_JOB_ID", "SLURM_NODELIST", "SLURM_NNODES"} <= plan.environ.keys()
            and "HYDRA_CONFIG_FILE" not in variables
        )
        if is_certain:
            words = [
                plan.environ.get(_EXTRA_ARGUMENTS),
                remote_start.for_splitting(facts.wrapper, forwarding.payload),
                "-",
            ]
            reason, origin = forwarding.reason, forwarding.origin
            plan.set(_EXTRA_ARGUMENTS, " ".join(filter(None, words)), reason, origin, local=True)
            plan.default("HYDRA_LAUNCHER", "slurm", reason, origin, local=True)
        return False  # a proxy gives its ranks the first node's environment, not its own


def _control_ports(proxy: Ancestor | None) -> list[str]:
    argv = proxy.argv if proxy else ()
    return [value for option, value in zip(argv, argv[1:]) if option == "--control-port"]


def _is_unknown_variable(name: str) -> bool:
    return bool(_OWN_VARIABLE.match(name)) and not (_BOOTSTRAP_VARIABLE.match(name) or _HARMLESS_VARIABLE.search(name))


def _has_option_file(command: Command, machine: Machine) -> bool:
    """Hydra takes default options, which may name hosts, from files that nobody has to mention."""
    install = os.path.dirname(os.path.dirname(machine.real_path(machine.which(command.head.argv[0]))))
    names = ("mpiexec.hydra.conf", "mpiexec.conf")
    starts = (f"{machine.home}/.", f"{install}/etc/", "/etc/", "/etc/mpich/", "")
    return any(machine.is_file(start + name) for start in starts for name in names)
