"""Words that start mpilaunch in front of a command on another node, where it may be missing or broken.

Each form runs the bare command where mpilaunch does not work. They use bash, since dash would drop exported functions
such as `module`. A daemon starts once on a node, so its form can afford to try `mpilaunch --version` first.
"""

from __future__ import annotations

_BASH = ("/bin/bash", "--norc", "-pc")
_PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-+,:@")


def is_plain(text: str) -> bool:
    """Whether it passes through any shell, and any launcher's splitting, as it is."""
    return _PLAIN.issuperset(text)


def unchecked(python: str, wrapper: str, payload: str) -> list[str]:
    """The one form that needs mpilaunch to be there. It goes straight to the second half of the command."""
    return [python, "-IS", f"{wrapper.rpartition('/')[0]}/_mpilaunch", wrapper, f"--forwarded={payload}", "--"]


def as_words(python: str, wrapper: str, payload: str) -> list[str]:
    """For each rank, under a launcher that passes its program's arguments on as they are.

    `python -V` takes a millisecond, and shows that it finds its libraries. From there on, _mpilaunch falls back itself.
    """
    script = '[ -r "$2" ] && "$0" -V >/dev/null 2>&1 </dev/null && exec "$0" "$@"; exec "${@:6}"'
    return [*_BASH, script, *unchecked(python, wrapper, payload)]


def for_splitting(wrapper: str, payload: str, skip: int = 0, before: str = "") -> str:
    """For a launcher that splits the string at spaces. The next word is dropped, and `skip` more.

    The script has tabs for its spaces. It has neither "$@" nor `=`, since Open MPI also hands the string
    to its daemons: in double quotes, where csh rejects the first, and in version 5 cut at the second.
    """
    steps = (
        f"shift {skip}",
        "set -f",
        "printf -v IFS %s",  # with that, $* is as good as "$@"
        f"{wrapper} --version >/dev/null 2>&1 </dev/null&&exec {wrapper} --forwarded {payload} -- {before} $*",
        f"exec {before} $*",
    )
    return " ".join([*_BASH, ";".join(steps).replace(" ", "\t")])


def for_shell_or_splitting(wrapper: str, payload: str, helper: str) -> str:
    """One string with two readings: ssh gives it to a login shell, sh or csh, and under Slurm it is split.

    To a shell, the quoted first part is a no-op, and the helper script does the work. Split at spaces,
    the first part is the command, and it skips the words that are meant for the shell.
    """
    # This prints `env "$@"`, which would not survive the double quotes in which a daemon passes it on.
    call = r"printf '\''env \42\44@\42'\''"
    script = f"test -r {helper} && . {helper} ; . <({call})"
    for_shell = f"true ; {' '.join(_BASH)} '{script}' - -u {wrapper} -u {payload}"
    # When split, the closing quote becomes bash's $0, and the last four words are arguments for this env.
    skipped = len(for_shell.split()) - 4
    return f"env -u ' {for_splitting(wrapper, payload, skipped, before='env')} ' {for_shell}"
