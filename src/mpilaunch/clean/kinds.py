"""The names and signatures of what jobs leave behind. Those of launchers and MPI libraries come from integrations."""

from __future__ import annotations

import re

from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.leftovers import MKSTEMP, Proof, Readers, Segment
from mpilaunch.model.request import Profile

_LOKY_TRACKER = rb"loky\.backend\.resource_tracker import main"
SEGMENTS = (
    *(kind for library in mpi.ALL for kind in library.segments),
    *(kind for launcher in launchers.ALL for kind in launcher.segments),
    Segment("UCX", r"ucx_shm_posix_[0-9a-f]+", telling=r"ucx_shm_posix_[0-9a-f]{4,}"),
    Segment("PSM", r"psm[23]_shm\..+", telling=r"psm[23]_shm\.{uid}[0-9a-fx.:]{4,}"),
    # The fields are a pid, the uid and a counter. With a short pid, that could also be a time or a range.
    Segment("libfabric", r"\d+:\d+:\d+", telling=r"[1-9]\d{3,6}:{uid}:(?:0|[1-9]\d*)"),
    Segment("NCCL", r"nccl-\w{6}", telling=f"nccl-{MKSTEMP}"),
    Segment("NCCL", r"nccl-shm-.+", telling=r"nccl-shm-(?:send|recv)-[0-9a-f]+(?:-\d+){2,3}"),  # before 2.12
    Segment(
        "PyTorch",
        r"torch_(\d+)_\d+(?:_\d+)?",
        Proof.OWNED,
        readers=Readers.REGISTERED,
        registrar=rb"^[^\0]*torch_shm_manager\0",
        is_sized_first=True,
        # The fields are a pid and 32 random bits. Short numbers could be a version, and eight digits a date.
        telling=r"torch_(?:\d{7}_\d+|\d{1,7}_\d{7,10})(?:_\d+)?",
    ),
    Segment(
        "joblib",
        r"joblib_memmapping_folder_(\d+)_.+",
        Proof.OWNED,
        readers=Readers.WORKERS,
        registrar=_LOKY_TRACKER,
        telling=r"joblib_memmapping_folder_[0-9a-f_]+",
        may_be_directory=True,
    ),
    Segment("joblib", r"sem\.loky-(\d+)-.+", Proof.OWNED, readers=Readers.WORKERS, registrar=_LOKY_TRACKER),
    Segment("OpenMP", r"__KMP_REGISTERED_LIB_(\d+)(?:_\d+)?", Proof.OWNED),
    Segment("Python", r"psm_[0-9a-f]{8}|sem\.mp-.+", Proof.NEVER),
)
SESSIONS = tuple(library.sessions for library in mpi.ALL if library.sessions)

HANGING_DAEMONS = tuple(name for launcher in launchers.ALL for name in launcher.hanging_daemons)
DEATH_PIPE_OPTIONS = tuple(option for launcher in launchers.ALL for option in launcher.death_pipe_options)
LINK_ARGUMENTS = tuple(word for launcher in launchers.ALL for word in launcher.link_arguments)
LOCAL_DAEMON_VARIABLES = tuple(name for launcher in launchers.ALL for name in launcher.local_daemon_variables)

REAPERS = ("systemd", "init", "tini", "dumb-init", "docker-init", "catatonit", "mpilaunch")
# How the names of processes begin that belong to a login or to mpilaunch, and read no job's data.
BYSTANDERS = ("sshd", "ssh-agent", "gpg-agent", "systemd", "(sd-pam)", "dbus-", "tmux", "screen", "mpilaunch", "mpl-")
SHELLS = ("sh", "bash", "zsh", "csh", "tcsh", "ksh", "fish")


def segments(profile: Profile) -> tuple[Segment, ...]:
    """The built-in kinds come first, so that no profile can make a NEVER kind removable."""
    return (
        *SEGMENTS,
        *(Segment("profile", _from_shell(pattern), is_trusted=True) for pattern in profile["cleanup.held_segments"]),
        *(
            Segment(
                "profile", _from_shell(pattern), Proof.OWNED, Readers.ANYONE, may_be_directory=True, is_trusted=True
            )
            for pattern in profile["cleanup.owned_segments"]
        ),
    )


def _from_shell(pattern: str) -> str:
    escaped = re.escape(re.sub(r"\*+", "*", pattern)).replace(r"\*", ".*").replace(r"\?", ".")
    return escaped.replace(r"\{pid\}", r"(?<!\d)(\d+)(?!\d)", 1)
