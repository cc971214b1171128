"""Commands that run another command: prefixes such as `env` and `uv run`, and container runtimes."""

from __future__ import annotations

import os
from typing import NamedTuple

from mpilaunch.integrations.syntax import ARGPARSE, GETOPT, UNABBREVIATED, Style, Syntax

CONTAINERS = ("apptainer", "singularity", "docker", "podman", "podman-hpc", "enroot", "shifter", "bwrap", "ch-run")
CONTAINER_CLIENTS = ("docker", "podman")  # the work goes on in processes that are not their descendants
REMOTE_SHELLS = ("ssh",)
REMOTE_CLIENTS = ("rsh", "pdsh", "clush", "kubectl", "ray")  # they wait for a command on another machine
MODULE_OPTIONS = ("-m", "--module")  # of a prefix that runs Python scripts itself


class Prefix(NamedTuple):
    syntax: Syntax
    operands: int = 0  # words between its options and the command
    selects: bool = False  # it chooses the environment, and so the interpreter and the library
    assigns: bool = False  # NAME=VALUE words follow its options
    script_option: str = ""  # if it runs Python scripts itself: gives a command the dependencies that a script lists


_CONDA_RUN = Syntax(
    switches="h s v debug-wrapper-scripts dev help live-stream no-capture-output verbose",
    values="n p cwd name prefix",
    style=ARGPARSE,
)
_MAMBA_RUN = Syntax(
    switches="d h v clean-env detach help live-stream no-capture-output verbose",
    values="a e n p r attach cwd env label name prefix relocate-prefix root-prefix",
    style=UNABBREVIATED,
)
# An option is unreadable here if the words after it are not a command.
_SYNTAX = {
    "env": Syntax(
        switches="0 i v debug help ignore-environment list-signal-handling null version",
        values="C a u argv0 chdir unset",
        optional="block-signal default-signal ignore-signal",
        unreadable="S split-string",
    ),
    "nohup": Syntax(switches="help version"),
    "nice": Syntax(switches="help version", values="n adjustment", number="n"),
    "ionice": Syntax(
        switches="V h t help ignore version", values="c n class classdata", unreadable="P p u pgid pid uid"
    ),
    "time": Syntax(switches="V a h p q v append help portability quiet verbose version", values="f o format output"),
    "timeout": Syntax(switches="f p v foreground help preserve-status verbose version", values="k s kill-after signal"),
    "stdbuf": Syntax(switches="help version", values="e i o error input output"),
    "taskset": Syntax(switches="V a c h all-tasks cpu-list help version", unreadable="p pid"),
    "numactl": Syntax(
        switches="""D H T V a b d l s t u all balancing cpu-compress dump dump-nodes hardware huge localalloc show
            strict touch verify version""",
        values="""C I L M N P S c f i m o p w cpubind cpunodebind file interleave length membind offset physcpubind
            preferred preferred-many shm shmid shmmode weighted-interleave""",
    ),
    "nsys profile": Syntax(  # closed source; only the common options
        values="""b c d e f n o p s t w x y backtrace capture-range capture-range-end cpuctxsw cuda-graph-trace
            cuda-memory-usage cuda-um-cpu-page-faults cuda-um-gpu-page-faults cudabacktrace delay duration env-var
            export force-overwrite gpu-metrics-device gpu-metrics-devices gpu-metrics-frequency gpuctxsw
            inherit-environment kill mpi-impl nic-metrics nvtx-capture opengl-gpu-workload osrt-threshold output
            python-sampling sample show-output stats stop-on-exit trace trace-fork-before-exec wait""",
        style=UNABBREVIATED,
    ),
    "perf stat": Syntax(
        switches="""A B S T a d g i j n v all-cpus all-kernel all-user append big-num detailed group hybrid-merge
            interval-clear json-output metric-no-group metric-no-merge metric-only no-aggr no-big-num no-csv-summary
            no-inherit no-merge no-scale null per-core per-die per-node per-socket per-thread percore-show-thread
            quiet scale smi-cost summary sync table topdown transaction verbose""",
        values="""C D G I M e o p r t x cgroup control cpu cputype delay event field-separator filter for-each-cgroup
            interval-count interval-print log-fd metrics output pid post pre repeat td-level tid timeout""",
        optional="iostat",
        style=GETOPT._replace(abbreviates=False),
    ),
    "perf record": Syntax(
        switches="""B N P R T W a b d g i n q s v all-cgroups all-cpus all-kernel all-user branch-any buildid-all
            buildid-mmap code-page-size data data-page-size dry-run exclude-perf group kcore kernel-callchains
            namespaces no-bpf-event no-buffering no-buildid no-buildid-cache no-inherit no-samples off-cpu overwrite
            per-thread period phys-data quiet raw-samples running-time sample-cpu sample-identifier stat strict-freq
            switch-events tail-synthesize timestamp timestamp-boundary timestamp-filename transaction user-callchains
            verbose weight""",
        values="""C D F G c e j k m o p r t u affinity branch-filter call-graph cgroup clang-opt clang-path clockid
            control count cpu delay event filter freq max-size mmap-flush mmap-pages num-thread-synthesize output pid
            proc-map-timeout realtime switch-max-files switch-output-event synth tid uid vmlinux""",
        optional="I S z aio aux-sample compression-level debuginfod intr-regs snapshot switch-output threads user-regs",
        style=GETOPT._replace(abbreviates=False),
    ),
    "strace": Syntax(
        switches="""A C D F T V Y Z c d f h i k n q r t v w x y z debug failed-only follow-forks help
            instruction-pointer no-abbrev output-append-mode output-separately seccomp-bpf successful-only summary
            summary-only summary-wall-clock syscall-number version""",
        values="""E I O P S U X a b e o p s u abbrev attach columns const-print-style decode-pids detach-on env fault
            inject interruptible kvm output raw read signal status string-limit summary-columns summary-sort-by
            summary-syscall-overhead trace trace-path user verbose write""",
        optional="""absolute-timestamps daemonize decode-fds quiet relative-timestamps stack-traces strings-in-hex
            syscall-times timestamps tips""",
    ),
    "valgrind": Syntax(style=Style(one_word=True)),
    "uv run": Syntax(
        switches="""U h n q v active all-extras all-groups all-packages compile-bytecode exact frozen help isolated
            locked managed-python native-tls no-binary no-build no-build-isolation no-cache no-config
            no-default-groups no-dev no-editable no-env-file no-index no-managed-python no-progress no-project
            no-python-downloads no-require-build-hashes no-sources no-sync offline only-dev quiet refresh reinstall
            require-build-hashes system-certs upgrade verbose""",
        values="""C P f i p w allow-insecure-host cache-dir color config-file config-setting config-settings-package
            default-index directory env-file exclude-newer exclude-newer-package extra extra-index-url find-links
            fork-strategy group index index-strategy index-url keyring-provider link-mode no-binary-package
            no-build-isolation-package no-build-package no-editable-package no-extra no-group no-sources-package
            only-group package prerelease prerelease-package project python python-platform refresh-package
            reinstall-package resolution upgrade-group upgrade-package with with-editable with-requirements""",
        unreadable="m s gui-script module script",
        style=UNABBREVIATED,
    ),
    "pixi run": Syntax(
        switches="""h n q v x as-is clean-env dry-run executable force-activate frozen help locked no-completions
            no-hard-links no-install no-progress no-ref-links no-symbolic-links quiet run-post-link-scripts skip-deps
            templated tls-no-verify use-environment-activation-cache verbose""",
        values="""e m w auth-file color concurrent-downloads concurrent-solves environment manifest-path
            pinning-strategy pypi-keyring-provider tls-root-certs workspace""",
        style=UNABBREVIATED,
    ),
    "poetry run": Syntax(
        switches="V h n q v ansi help no-ansi no-cache no-interaction no-plugins quiet verbose version",
        values="C P directory project",
        style=UNABBREVIATED,
    ),
    "conda run": _CONDA_RUN,
    "mamba run": _MAMBA_RUN,
    "micromamba run": _MAMBA_RUN,
}
_MPILAUNCH = Syntax(
    switches="h q v dry-run exec fail-on-leak help json keep-tmp quiet strict verbose version",
    values="p expect forwarded grace profile question report set skip stall-timeout timeout verify",
    unreadable="n np as hosts per-node",  # with these it starts a launcher
    style=Style(short_equals=True),
)
_SELECTORS = ("uv run", "pixi run", "poetry run", "conda run", "mamba run", "micromamba run")

PREFIXES = {name: Prefix(syntax, selects=name in _SELECTORS) for name, syntax in _SYNTAX.items()} | {
    "env": Prefix(_SYNTAX["env"], assigns=True),
    "uv run": Prefix(_SYNTAX["uv run"], selects=True, script_option="--with-requirements"),
    "timeout": Prefix(_SYNTAX["timeout"], operands=1),
    "taskset": Prefix(_SYNTAX["taskset"], operands=1),
    "mpilaunch": Prefix(_MPILAUNCH),
    "mpilaunch run": Prefix(_MPILAUNCH),
}


def described(value_options: list[str]) -> Prefix:
    """One that a profile adds. It lists the options that take a value, so all others are switches."""
    names = " ".join(option.lstrip("-").replace("_", "-") for option in value_options)
    return Prefix(Syntax(values=names, style=Style(any_dashes=True, attaches=True, unlisted_are_switches=True)))


def is_shell(word: str) -> bool:
    return os.path.basename(word) in ("sh", "ash", "bash", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh")
