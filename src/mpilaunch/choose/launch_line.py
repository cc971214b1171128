"""Choosing the launcher for `mpilaunch -n`, and writing its command line."""

from __future__ import annotations

import os
from collections.abc import Iterator

from mpilaunch import masking
from mpilaunch.choose import layout as layouts
from mpilaunch.errors import Error
from mpilaunch.integrations import frameworks, launchers, mpi, schedulers
from mpilaunch.model.enums import MpiUse, Severity
from mpilaunch.model.finding import finding
from mpilaunch.model.request import DEFAULT_ORIGIN, Profile
from mpilaunch.model.start import InstalledLauncher, Layout, Order, ProgramKind, Start, Survey
from mpilaunch.text import shortened

_ON_FAILURE = "watch.rank_failure"


def make(survey: Survey, profile: Profile) -> Start:
    kind, evidence = _kind(survey)
    layout, findings = layouts.make(survey, profile)
    installed = _choose(survey, kind, layout)
    launcher = launchers.get(installed.name)
    # Options that were written for the site's launcher would mean nothing to another.
    site_options = profile["launcher.options"] if survey.site_launcher in (None, installed) else []
    _check_words(survey, launcher.separates_programs, launcher.title)
    settings = _implied(survey, kind, profile)
    is_framework = kind is ProgramKind.TORCH or bool(survey.program.framework)
    is_ending = (
        settings.get(_ON_FAILURE, profile[_ON_FAILURE]) == "end" and profile.table("rules").get("rank-failed") != "off"
    )
    order = Order(
        layout,
        survey.environ,
        in_allocation=bool(survey.allocation),
        library=survey.program.library,
        plugin=_plugin(installed, survey) if kind is ProgramKind.MPI else "",
        kind=ProgramKind.TORCH if is_framework else kind,
        may_bind=not any("bind" in word for word in site_options),
        # A training program has threads and loader workers, which one core would starve.
        unbound=is_framework or (layout.is_here and survey.here.is_narrowed),
        # That is how torchrun behaves. The survivors may spin in CUDA, where the watch could prove nothing.
        ends_on_failure=is_framework and is_ending,
    )
    is_pool = kind is ProgramKind.MPI and bool(survey.as_pool) and layout.ranks > 1  # a single master spawns its pool
    evidence += "; rank 0 runs it, and the others are its MPIPoolExecutor's workers" if is_pool else ""
    program = launcher.program_words(_program(survey, installed, is_pool=is_pool))
    scheduler = schedulers.get(schedulers.allocation(survey.environ).scheduler)
    rivals = [name for name in scheduler.rival_variables if name in survey.environ] if launcher.starts_mpi else []
    unset = [word for name in (*rivals, *launcher.unset_for(order)) for word in ("-u", name)]
    before = ["env", *unset] if unset else []
    argv = (*before, *installed.words, *launcher.options_for(order), *site_options, *program)
    needed = launcher.variables_for(order) | (survey.for_other_nodes if len(layout.counts) != 1 else {})
    variables = {name: value for name, value in needed.items() if name not in survey.environ}
    settings |= {f"env.default.{name}": value for name, value in variables.items()}
    settings |= {f"env.set.{name}": value for name, value in launcher.overwritten(order).items()}
    settings |= {f"env.set.{name}": value for name, value in _shared_threads(survey, layout).items()}
    made = Start(argv, installed.name, kind, evidence, layout, variables, settings, tuple(findings))
    return made._replace(watch_ends_on_failure=order.ends_on_failure and launcher.ignores_exit_status)


def _shared_threads(survey: Survey, layout: Layout) -> dict[str, str]:
    """A scheduler that sets the threads unasked may give each rank all of a node's CPUs. A number that fits stays."""
    if not (survey.own_threads and layout.counts):
        return {}
    at_most = sum(len(core.cpus) for core in survey.here.cores) // max(layout.counts.values())
    is_known = all(slots.cpus for slots in survey.allocation)
    share = max(1, layout.cpus_per_rank if is_known else at_most)
    return {"OMP_NUM_THREADS": str(share)} if share < survey.own_threads else {}


def _check_words(survey: Survey, separates_programs: bool, title: str) -> None:
    if separates_programs and ":" in survey.argv:
        raise Error(
            f"-n starts one program, but {title} would take the `:` among its arguments for the start of another",
            "for several programs, name the launcher yourself; to pass on a colon, put the command in a script",
        )


def _kind(survey: Survey) -> tuple[ProgramKind, str]:
    program, framework = survey.program, survey.program.framework
    if survey.wanted.kind:
        return survey.wanted.kind, "--as says so"
    loads = f", and loads {program.library.label}" if program.library else ""
    if program.use is MpiUse.CERTAIN:  # a framework beside MPI gets its variables under an mpirun too
        return ProgramKind.MPI, f"{program.evidence or f'{program.binary} links MPI'}{loads}"
    may_use_mpi = program.use is MpiUse.POSSIBLE and bool(program.library)
    if framework and framework.spawns:
        seen = [framework.evidence, "so it starts its own workers, and each of several copies would do so"]
        raise _unclear(survey, seen, "run it without -n; if it does that only where RANK is unset, add --as torch")
    if framework and may_use_mpi:
        raise _unclear(survey, [framework.evidence, program.evidence])
    if framework:
        return ProgramKind.TORCH, framework.evidence
    if may_use_mpi:
        return ProgramKind.MPI, f"{program.evidence}{loads}"
    if program.use is MpiUse.POSSIBLE:
        raise _unclear(survey, [f"{program.evidence}, but no MPI library can be loaded"])
    if program.unread:
        evidence = "so mpilaunch cannot tell how the ranks find each other"
        fix = "check the command; if it is right, add --as mpi or --as torch"
        raise Error(*finding("program-unclear", Severity.ERROR, program.unread, evidence, fix=fix).lines())
    unseen = "it neither imports nor links MPI, and uses no torch.distributed" if program.visible else program.evidence
    raise _unclear(survey, [unseen])


def _unclear(survey: Survey, evidence: list[str], fix: str = "") -> Error:
    message = f"cannot tell how the ranks of `{shortened(masking.command_line(survey.argv))}` find each other"
    return Error(*finding("program-unclear", Severity.ERROR, message, *evidence, fix=fix).lines())


def _choose(survey: Survey, kind: ProgramKind, layout: Layout) -> InstalledLauncher:
    for installed in _for_mpi(survey) if kind is ProgramKind.MPI else _for_framework(survey):
        if not installed:
            continue
        launcher = launchers.get(installed.name)
        if launcher.can_start(layout):
            return installed
        # Going around the site's launcher could mean going around its scheduler. torchrun is only for one node.
        if installed is survey.site_launcher and launcher.name != frameworks.get(ProgramKind.TORCH).launcher:
            raise Error(
                f"launcher.command: -n cannot tell {installed.words[0]} to start the ranks in this way",
                "leave out --hosts and --per-node, and use launcher.options; or name the launcher yourself, without -n",
            )
    library = survey.program.library
    if kind is ProgramKind.TORCH:
        message = "no launcher that can start these ranks is installed"
        fix = "install one, as with `pip install mpich`; the program itself needs no MPI"
        raise Error(*finding("launcher-missing", Severity.ERROR, message, fix=fix).lines())
    message = f"no launcher is installed for {library.label}" if library else "no mpirun is installed, or in PATH"
    raise Error(*finding("launcher-missing", Severity.ERROR, message).lines())


def _for_mpi(survey: Survey) -> Iterator[InstalledLauncher | None]:
    """The best first."""
    library, site, scheduler = survey.program.library, survey.site_launcher, survey.scheduler_launcher
    if site and launchers.get(site.name).starts_mpi:
        yield site
    if scheduler and _plugin(scheduler, survey):
        yield scheduler
    for installed in survey.mpiruns:
        works = library and mpi.works(library, launchers.get(installed.name).own_starter, survey.environ)
        if not library or works or (works is None and installed.words[0] == library.launcher):
            yield installed
    if not (library and library.plain):  # it may have been built for the scheduler's launcher, or the site's own
        yield scheduler
        yield from (installed for installed in survey.mpiruns if not launchers.get(installed.name).own_starter)


def _for_framework(survey: Survey) -> Iterator[InstalledLauncher | None]:
    """Any launcher will do that mpilaunch can stand behind, to give each rank its variables."""
    site = survey.site_launcher
    if site and not launchers.get(site.name).starts_mpi:
        yield site
    # Only a step's tasks get the signal that warns of a batch job's time limit, and torchrun would die of it.
    scheduler = survey.scheduler_launcher
    if survey.is_batch_script and scheduler and launchers.get(scheduler.name).wraps_ranks and not site:
        yield scheduler
    yield survey.framework_launcher
    understood = frameworks.get(survey.program.framework.name if survey.program.framework else "").understood_launchers
    mpiruns = sorted(
        survey.mpiruns,
        key=lambda installed: (
            installed.name not in understood,
            not launchers.get(installed.name).forwards_environment,
        ),
    )
    for installed in (site, scheduler, *mpiruns):
        if installed and launchers.get(installed.name).wraps_ranks:
            yield installed


def _plugin(installed: InstalledLauncher, survey: Survey) -> str:
    """The one through which the program's library is known to reach that launcher."""
    library = survey.program.library
    if not library:
        return ""
    for starter in mpi.get(library.vendor).starters:
        if starter in installed.plugins.offered and mpi.works(library, starter, survey.environ):
            return str(starter)
    return ""


def _program(survey: Survey, installed: InstalledLauncher, *, is_pool: bool) -> list[str]:
    """An mpirun may put its own directory first in PATH, or start from another PATH on another node."""
    words, own = list(survey.argv), survey.program.program.argv
    at = len(words) - len(own)
    words[at:] = survey.as_pool if is_pool else own
    if survey.path and words[at] == own[0] and launchers.get(installed.name).is_mpirun:
        words[at] = words[at] if "/" in words[at] else os.path.abspath(survey.path)
    return words


def _implied(survey: Survey, kind: ProgramKind, profile: Profile) -> dict[str, object]:
    """What the profile itself says stays."""
    implied: dict[str, object] = {_ON_FAILURE: "end"}
    program = survey.program
    # A compiled MPI program has no use for the variables, and is spared a wrapper for each rank. One that is to get
    # its GPU as device 0 must not pass for a framework's.
    is_plain_mpi = kind is ProgramKind.MPI and not program.framework
    if not (is_plain_mpi and ((program.binary and program.libmpi) or profile["gpus.one_per_rank"])):
        implied["frameworks.env"] = list(frameworks.NAMES)
    return {key: value for key, value in implied.items() if profile.settings[key].origin == DEFAULT_ORIGIN}
