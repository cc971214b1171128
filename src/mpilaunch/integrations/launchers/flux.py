"""`flux run`, from its source and manual."""

from __future__ import annotations

import os
from collections.abc import Mapping

from mpilaunch.integrations.frameworks import LOCAL_SIZE
from mpilaunch.integrations.launchers.base import Launcher, RankVariables
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.mpi.base import Starter
from mpilaunch.integrations.syntax import UNABBREVIATED, Syntax
from mpilaunch.model.program import Command, Plugins, Program
from mpilaunch.model.rank import RankInfo
from mpilaunch.model.start import Layout, Order, ProgramKind

# `flux run` of flux-core 0.88. A site's plugins add options that are unknown here.
FLUX_RUN = Syntax(
    switches="l u v x debug-emulate dry-run exclusive label-io list-plugins quiet unbuffered verbose",
    values="""B N S c g n o q t add-file bank begin-time cores cores-per-task cwd dependency env env-file env-remove
        error flags gpus-per-node gpus-per-task input job-name nodes ntasks output queue requires rlimit setattr
        setopt signal taskmap tasks-per-core tasks-per-node time-limit urgency wait-event""",
    unreadable="help",  # takes the next word if there is one
    style=UNABBREVIATED,
)


class FluxRun(Launcher):
    name = title = "flux"
    commands = ("flux run",)
    process_names = ("flux-job",)  # `flux run` becomes `flux-job attach` once it has submitted the job
    syntax = FLUX_RUN
    size_options = "n ntasks"
    is_remote = True
    wraps_ranks = True
    rank_variables = RankVariables("FLUX_TASK_RANK", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID")
    job_variables = ("FLUX_JOB_ID", "FLUX_ENCLOSING_ID")

    def read_rank(self, environ: Mapping[str, str]) -> RankInfo | None:
        """No variable counts a node's tasks."""
        info = super().read_rank(environ)
        return info._replace(local_size=info.size) if info and environ.get("FLUX_JOB_NNODES") == "1" else info

    def plugins(self, command: Command, machine: Machine) -> Plugins:
        """Its own PMI is the one that Hydra speaks. PMIx is a package of its own."""
        flux = machine.which(command.head.argv[0])
        path = machine.output([flux, "config", "builtin", "shell_pluginpath"], depends_on=[flux]).strip()
        has_pmix = any(machine.exists(f"{directory}/pmix.so") for directory in path.split(":") if directory)
        return Plugins(offered=(Starter.PMI2, Starter.PMIX) if has_pmix else (Starter.PMI2,))

    def can_start(self, layout: Layout) -> bool:
        """On this node alone no login is needed, and a job of Flux's would wait for the script's other jobs."""
        return not (layout.is_here or layout.is_dictated or layout.block)

    def options_for(self, order: Order) -> list[str]:
        layout = order.layout
        # Without --exclusive, a task gets one core and no GPU.
        words = [f"--nodes={len(layout.counts)}", f"--ntasks={layout.ranks}", "--exclusive"]
        words.append(f"--requires=host:{','.join(layout.counts)}")
        if order.plugin == Starter.PMIX:
            words.append("--setopt=pmi=pmix")
        # By default it kills a rank that is still saving its results 30 s after another has finished.
        words.append("--setopt=exit-timeout=none")
        return [*words, "--setopt=exit-on-error"] if order.ends_on_failure else words

    def variables_for(self, order: Order) -> dict[str, str]:
        per_node = order.layout.per_node
        return {LOCAL_SIZE: str(per_node)} if order.kind is ProgramKind.TORCH and per_node else {}

    def options_for_wrapped(self, command: Command, program: Program, environ: Mapping[str, str]) -> list[str]:
        """Flux names a job after its program, which would now be bash."""
        return [] if command.option("job-name") else [f"--job-name={os.path.basename(command.argv[program.at])}"]
