"""The library of Open MPI 4 and 5. `mca` and `mca_sources` know its parameters; its mpirun is among the launchers."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from mpilaunch.integrations.end_report import EndReport
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.mpi import mca, mca_sources
from mpilaunch.integrations.mpi.base import MpiLibrary, Starter
from mpilaunch.model.enums import Hint, Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, Misfit, finding
from mpilaunch.model.leftovers import Segment, Sessions
from mpilaunch.model.machine import Node
from mpilaunch.model.plan import Draft
from mpilaunch.model.program import Command, Library, Parameter, Program, SuspectSetting
from mpilaunch.model.request import Profile
from mpilaunch.model.watch import JoinState

_SESSION_BASE = "orte_tmpdir_base"
_SEGMENT_USERS = ("btl_vader", "osc_sm", "osc_rdma", "osc_ucx")
_SSH_PARAMETERS = ("plm", "plm_rsh_agent", "orte_rsh_agent")
# By major version. Other components give up at once without their hardware.
_SLOW_COMPONENTS = {4: {"mtl": "^psm,psm2,ofi", "btl": "^ofi"}, 5: {"mtl": "^ofi", "btl": "^ofi"}}
_TRANSPORT_FRAMEWORKS = ("pml", "mtl", "btl", "osc")
_CHOSEN_FRAMEWORKS = (*_TRANSPORT_FRAMEWORKS, "coll", "io", "smsc")
_FABRIC_COMPONENTS = frozenset(("ucx", "openib", "psm", "psm2", "usnic", "ugni", "yalla", "mxm"))
_INSTALL_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "OPAL_PREFIX", "OMPI_MCA_mca_base_component_path")
# What happens when version 5 ignores a parameter.
_FAILURES_WITHOUT = {
    "rmaps_base_oversubscribe": ("not-enough-slots",),
    "btl_vader_single_copy_mechanism": ("cma-denied",),
    "orte_rsh_agent": ("no-ssh-agent", "node-unreachable"),
}
_USUAL_TRANSPORTS = {"ob1", "self", "sm", "vader", "tcp"}
# libfabric and PSM also work without a fabric, for those who ask.
_TUNED_PARAMETERS = ("mtl_ofi_", "mtl_psm", "btl_ofi_", "pml_cm_", "opal_common_ofi_", mca_sources.TUNED, mca.UNREAD)


class OpenMpi(MpiLibrary):
    name = "Open MPI"
    version_pattern = r"Open MPI v(\d+)"
    launcher_names = ("mpirun.openmpi", "mpirun")  # Debian gives each MPI's launcher a suffix
    info_command = "ompi_info"
    starters = (Starter.PMIX, Starter.OPEN_MPI)
    variable_prefixes = ("OMPI_", "OPAL_", "PRTE_")
    one_launch_variables = ("_tmpdir_base", "_session_dir", "_MCA_mtl", "_MCA_btl")
    hint_words: Mapping[Hint, tuple[str, ...]] = {
        Hint.SETS_TRANSPORTS: ("OMPI_MCA_",),
        Hint.SETS_MPI_VARIABLES: ("OMPI_MCA_",),
        Hint.FORBIDS_OVERSUBSCRIPTION: ("nooversubscribe", "NOOVERSUBSCRIBE", "NoOversubscribe"),
    }
    # Only those that have rivals, those that choose how other nodes are reached, and the ranking.
    parameter_pattern = r"(?:_MCA_|(?<![\w-]))([a-z]\w*_(?:include|exclude|tmpdir_base|rsh_agent)|plm|-x|--?rank-?by)\b"
    # A singleton of version 5 that spawns starts `prte`, which reads only its own spelling.
    root_consent = tuple(f"{side}_ALLOW_RUN_AS_ROOT{end}" for side in ("OMPI", "PRTE") for end in ("", "_CONFIRM"))
    no_files_variables: Mapping[str, str] = {"OMPI_MCA_mca_base_param_files": os.devnull}
    needs_home = True
    # Version 4 with PMIx 4 can lose a message on the way to its daemon, above all on a busy node.
    lost_message_sign = "orte/util/show_help.c"
    mapping = rb"/libmpi(?:-\w+)?\.so\.[248]0"
    lost_peer_statuses = (14,)  # MPI_ERR_UNKNOWN, in version 5
    initialised_mappings = (b"vader_segment.", b"sm_segment.", b"smseg-", b"pmix-gds-shmem")
    segments = (
        Segment("Open MPI 4", r"vader_segment\..+\.[0-9a-f]+\.\d+"),
        # Version 5 leaves the segment of every singleton, whose job number ends in 0000.
        Segment("Open MPI 5", r"sm_segment\..+\.[0-9a-f]+\.\d+", routine=r"sm_segment\..+0000\.0"),
        Segment("Open MPI", r"osc_(?:sm|rdma|ucx)\..+\.[0-9a-f]+\..+", telling=r".+\.[0-9a-f]{5,8}(?:\.\d+)+"),
        Segment("Open MPI", r"open_mpi\.\d{4}", telling=r"open_mpi\.0\d{3}"),  # a counter, and not a year
    )
    sessions = Sessions(
        prefixes=("ompi.", "prte", "prtrn.", "mpirun.", "mpiexec.", "pmix"),
        shared=r"(?:ompi|prte)\.(?P<host>.+)\.{uid}",
        shared_name="ompi.{host}.{uid}",
        inner=r"(?:pid|dvm)\.(?P<pid>\d+)|jf\.\d+|dvm",
        singletons="jf.0",
        singleton_segment=r"sm_segment\..+\.([0-9a-f]+)\.\d+",
        owned=r"(?:prterun|prte|prted|mpirun|mpiexec)\.(?P<host>.+)\.(?P<pid>\d+)\.{uid}",
        terse=r"(?:ompi\.|prte\.|prtrn\.|prted\.|pmix-|pmix_dstor_(?:ds\d\d_)?)(?P<pid>\d+)",
        contact_file="contact.txt",
        held_files=("hwloc.sm", "pmix-gds-shmem", "smseg-", "smdataseg-", "initial-pmix_shared-segment"),
        other_files=r"pmix\.(?:.+\.tool(?:\..+)?|(?:sys|sysctrlr|sched)\..+)",  # where PMIx servers listen
        output_files="output-",
        runtime_libraries=rb"/lib(?:open-pal|prrte|pmix)[-.]",
    )
    interface_setting = "OMPI_MCA_btl_tcp_if_include={0}"
    end_reports = (
        EndReport("MPI_ABORT", "abort", r"MPI_ABORT was invoked on rank (?P<rank>\d+)", act="called MPI_Abort"),
    )

    def uses_all_interfaces(self, machine: Machine) -> bool:
        mpirun = Command(("mpirun",), Program(("mpirun",)), ())
        return not any(name.startswith("btl_tcp_if_") for name in self.parameters(mpirun, (), machine))

    def is_plain(self, library: Library, version: str, loaded: Sequence[str], machine: Machine) -> bool:
        """Version 4 may have components for Slurm's or Cray's own PMI."""
        if library.major >= 5:
            return True
        directory = os.path.dirname(library.path)
        places = (f"{directory}/openmpi", f"{directory}/openmpi3", f"{directory}/openmpi/lib/openmpi3")
        names = [name for place in places for name in machine.entries(place)]
        components = [name for name in names if name.startswith("mca_pmix_") and name.endswith(".so")]
        return bool(components) and not any(name.endswith(("_s1.so", "_s2.so", "_cray.so")) for name in components)

    def own_parameter_file(self, library: Library, machine: Machine) -> str:
        prefix = os.path.dirname(os.path.dirname(library.launcher))
        etc = mca_sources.install_directory(prefix, machine) if library.launcher else ""
        return f"{etc}/{mca_sources.FILE}" if etc else ""

    def parameter_files(self, command: Command, libraries: Sequence[Library], machine: Machine) -> list[str]:
        return mca_sources.files(command, _own_files(libraries), machine)

    def parameters(self, command: Command, libraries: Sequence[Library], machine: Machine) -> dict[str, Parameter]:
        return mca_sources.read(command, _own_files(libraries), machine)

    def settings_in_files(self, facts: Facts, library: Library | None) -> list[SuspectSetting]:
        found = []
        for name, (value, source) in facts.parameters.items():
            if source.endswith("params.conf") and name.isidentifier():
                prefix = "PRTE_MCA_" if "prte" in "/".join(source.split("/")[-2:]) else "OMPI_MCA_"
                is_sites = os.path.basename(source) != "mca-params.conf"
                found.append(SuspectSetting(name, value, is_sites, file=source, variable=prefix + name))
        return found

    def components(self, facts: Facts, library: Library, machine: Machine) -> dict[str, tuple[str, ...]]:
        if not (library.launcher and any(_chosen_components(facts))):
            return {}
        # The user's parameters would narrow its list, and hwloc could hang.
        # The others are removed by name, since a value must not be on a command line.
        removed = [word for name in machine.environ if name not in _INSTALL_VARIABLES for word in ("-u", name)]
        info = os.path.join(os.path.dirname(library.launcher), self.info_command)
        clean = ["HOME=/", "HWLOC_COMPONENTS=-gl", *map("=".join, self.no_files_variables.items())]
        listing = machine.output(["/usr/bin/env", *removed, *clean, info, "--parsable"], depends_on=None)
        found: dict[str, tuple[str, ...]] = {}
        for framework, name in dict.fromkeys(re.findall(r"^mca:(\w+):(\w+):version", listing, re.MULTILINE)):
            found[framework] = (*found.get(framework, ()), name)
        return found

    def inspect_node(self, node: Node, machine: Machine) -> Node:
        prefix = machine.environ.get("OPAL_PREFIX")
        return node._replace(library_prefix=machine.real_path(prefix)) if prefix else node

    def join_state(self, maps: bytes, environ: Mapping[str, str], children: Sequence[str]) -> JoinState:
        is_initialised = self.has_started(maps)
        if "PMIX_RANK" in environ:
            return JoinState.JOINED if is_initialised else JoinState.LOADED
        # A singleton of version 4 starts a daemon. Version 5, whose segment this is, speaks nothing but PMIx.
        if "orted" in children or b"/sm_segment." in maps:
            return JoinState.ALONE
        # Version 4 can be built to speak Slurm's or Cray's own PMI, though never Hydra's.
        if "PMI_RANK" in environ and "MPI_LOCALRANKID" not in environ:
            return JoinState.JOINED if is_initialised else JoinState.UNKNOWN
        return JoinState.CUT_OFF

    def works_with(self, library: Library, starter: Starter, environ: Mapping[str, str]) -> bool | None:
        if starter in (Starter.OPEN_MPI, Starter.HYDRA):  # however it was built
            return starter is Starter.OPEN_MPI
        return super().works_with(library, starter, environ)

    def check(self, facts: Facts, node: Node) -> Iterator[Finding]:
        if node.library_prefix and node.launcher_prefix and node.library_prefix != node.launcher_prefix:
            evidence = f"OPAL_PREFIX leads to {node.library_prefix}, but mpirun is from {node.launcher_prefix}"
            message = "parts of two Open MPI installs may load together"
            yield finding("mixed-install", Severity.WARNING, message, evidence)

    def misfits(self, facts: Facts, node: Node, environ: Mapping[str, str]) -> Iterator[Misfit]:
        majors = [library.major for library in facts.libraries if library.vendor == self.name]
        launcher = facts.command.launcher
        is_version_5 = launcher == "prterun" or (launcher != "orterun" and min(majors, default=0) >= 5)
        if is_version_5:
            yield from _outdated(facts, node, environ)
        for framework, source, names in _chosen_components(facts):
            built = node.components.get(framework, ())
            # Version 5 takes vader for sm.
            absent = [name for name in names if built and name not in built and (name != "vader" or "sm" not in built)]
            if absent:
                message = f"{source} names {' and '.join(absent)}, which this Open MPI does not have"
                evidence = f"its {framework} components are {', '.join(sorted(built))}"
                fix = f"name one of those, or leave out {source}"
                found = finding("component-missing", Severity.INFO, message, evidence, fix=fix)
            elif _FABRIC_COMPONENTS.issuperset(names) and node.rdma_devices == () and not node.has_fabric:
                message = f"{source} asks for {' and '.join(names)}, but this node has no fabric"
                found = finding("component-missing", Severity.INFO, message, fix=f"leave out {source} on this node")
            else:
                continue
            is_fatal = framework == "pml" and len(absent) == len(names)
            yield Misfit((framework, source), found, ("peers-unreachable",), is_fatal=is_fatal)

    def has_chosen_transports(self, plan: Draft, facts: Facts) -> bool:
        """Exclusions are no choice, unless they leave the job to rely on what would be skipped."""
        for framework in _TRANSPORT_FRAMEWORKS:
            listed = mca.current(plan, facts, framework) or "^"
            if not listed.startswith("^") or _USUAL_TRANSPORTS.intersection(listed[1:].split(",")):
                return True
        exported = [name for name, _ in facts.command.exported if name.startswith(mca.PREFIXES)]
        variables = [name.removeprefix("OMPI_MCA_") for name in facts.variables(plan.environ)]
        names = [*facts.parameters, *variables]
        return bool(exported) or any(name.startswith(_TUNED_PARAMETERS) or "hostfile" in name for name in names)

    def accepts_session_directory(self, plan: Draft, facts: Facts) -> bool:
        names = [_SESSION_BASE, "orte_top_session_dir"]
        if _may_travel(facts):
            names.append("orte_local_tmpdir_base")
        return all(mca.is_free(plan, facts, name) for name in names)

    def use_session_directory(self, plan: Draft, facts: Facts, path: str, origin: str) -> None:
        reason = "a session directory of the job's own"
        if not (_may_travel(facts) or facts.has_unread_calls):
            mca.put(plan, facts, _SESSION_BASE, path, reason, origin, local=True)
            return
        # The usual parameter would have every daemon create this node's directory, and leave it behind.
        # Version 5 can set it for one side alone. Version 4 cannot, but removes a top directory itself.
        is_daemon = facts.position is Position.DAEMON
        # Each base has a rival, which a script that was not read may set. A top directory has none.
        if not facts.has_unread_calls or _has_unfit_tmpdir(plan):
            side = "remote" if is_daemon else "local"
            plan.set(f"PRTE_MCA_prte_{side}_tmpdir_base", path, reason, origin, local=True)
        if is_daemon or os.path.dirname(os.path.dirname(path)) == "/tmp":  # every node can make a directory there
            plan.set("OMPI_MCA_orte_top_session_dir", path, reason, origin, local=True)

    def apply_profile(self, plan: Draft, facts: Facts, profile: Profile) -> None:
        if profile["mpi.allow_root"] and facts.host.uid == 0:
            for name in self.root_consent:
                plan.default(name, "1", "the profile allows root", profile.origin("mpi.allow_root"))
        if profile["mpi.oversubscribe"]:
            _oversubscribe(plan, facts, profile.origin("mpi.oversubscribe"))
        for name, value in profile.table("mca").items():
            mca.put(plan, facts, name, value, "the profile's parameter", profile.origin(f"mca.{name}"))

    def repair(self, plan: Draft, facts: Facts) -> None:
        """Version 4 fails without ssh, even where it has no use for it."""
        if facts.has_ssh or not facts.stays_here or facts.position not in (Position.SINGLETON, Position.LAUNCHER):
            return
        if all(mca.is_free(plan, facts, name) and name not in facts.named_parameters for name in _SSH_PARAMETERS):
            plan.set("OMPI_MCA_plm", "^rsh", "there is no ssh, and one node needs none", "no-ssh-agent", local=True)

    def move_segments(self, plan: Draft, facts: Facts, path: str, reason: str, origin: str) -> None:
        for user in _SEGMENT_USERS:
            mca.put(plan, facts, f"{user}_backing_directory", path, reason, origin, local=True)

    def disable_single_copy(self, plan: Draft, facts: Facts, reason: str) -> None:
        mca.put(plan, facts, "btl_vader_single_copy_mechanism", "none", reason, "cma-denied", local=True)

    def skip_fabrics(self, plan: Draft, facts: Facts, library: Library, reason: str, origin: str) -> None:
        if not library.parameters:  # the exclusions in its own file could not be merged with ours
            return
        for framework, excluded in _SLOW_COMPONENTS.get(library.major, {}).items():
            mca.put(plan, facts, framework, excluded, reason, origin, local=True)


def _chosen_components(facts: Facts) -> Iterator[tuple[str, str, list[str]]]:
    """Each framework whose components the user has listed, the setting's name, and that list."""
    for framework in _CHOSEN_FRAMEWORKS:
        chosen = facts.parameters.get(framework)
        if chosen and chosen.value and not chosen.value.startswith("^"):
            yield framework, chosen.label(framework), chosen.value.split(",")


def _outdated(facts: Facts, node: Node, environ: Mapping[str, str]) -> Iterator[Misfit]:
    for name, given in facts.parameters.items():
        successor = mca.successor(name, given.value)
        if not successor:
            continue
        variable, value = successor
        if variable in environ or variable.partition("_MCA_")[2] in facts.parameters:
            continue  # the user has provided for both versions
        is_about_slots = name == "rmaps_base_oversubscribe"
        has_slots = facts.command.option("oversubscribe", "map-by", "use-hwthread-cpus") or facts.allocation.id
        is_fatal = is_about_slots and facts.is_confined and 0 < node.cpus.cores < (facts.size or 0) and not has_slots
        message = f"Open MPI 5 ignores {given.label(name)}, which belongs to version 4"
        level = Severity.WARNING if is_fatal else Severity.INFO
        found = finding("parameter-ignored", level, message, fix=f"export {variable}={shlex.quote(value)}")
        yield Misfit((name, given.source), found, _FAILURES_WITHOUT.get(name, ()), can_stop_mpi=is_about_slots)


def _own_files(libraries: Sequence[Library]) -> list[str]:
    return [library.parameters for library in libraries if library.parameters]


def _has_unfit_tmpdir(plan: Draft) -> bool:
    return any(found.rule == "tmpdir-unusable" for found in plan.findings)


def _may_travel(facts: Facts) -> bool:
    return facts.may_spread or facts.position is Position.DAEMON


def _oversubscribe(plan: Draft, facts: Facts, origin: str) -> None:
    if Hint.FORBIDS_OVERSUBSCRIPTION in facts.hints or not mca.is_free(plan, facts, "rmaps_base_no_oversubscribe"):
        return
    reason = "the profile allows more ranks than cores"
    mca.put(plan, facts, "rmaps_base_oversubscribe", "1", reason, origin)
    mca.put(plan, facts, "mpi_yield_when_idle", "1", "ranks that share a core must not spin", origin)
    # Version 5 has it as a modifier of the mapping policy.
    theirs = facts.parameters.get("rmaps_default_mapping_policy")
    policy = theirs.value if theirs else ""
    if not policy and facts.may_spread:
        # The modifier alone ignores the hosts' slots, and piles the ranks onto the first host. Mapping by slot
        # does not, but it fails with some rankings. So a job that chooses a ranking is mapped as it is bare.
        names = [*facts.parameters, *facts.named_parameters, *(option.name for option in facts.command.options)]
        if any(re.search(r"rank-?by|ranking_policy", name) for name in names):
            return
        policy = "slot"
    if "oversubscribe" not in policy.lower():
        plan.set("PRTE_MCA_rmaps_default_mapping_policy", f"{policy}:oversubscribe", reason, origin)
