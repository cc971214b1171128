"""The names and signatures of what MPI and training jobs leave behind."""

from __future__ import annotations

import re
from typing import NamedTuple

from mpilaunch.model.profile import Profile

HELD, OWNED, NEVER = "held", "owned", "never"


class Segment(NamedTuple):
    library: str
    pattern: str  # for OWNED kinds, its one group is the owner's pid
    proof: str = HELD  # HELD: its creator keeps it open or mapped from the start
    readers: bytes = b""  # a library that any process which may yet open it has loaded


SEGMENTS = (
    Segment("Open MPI 4", r"vader_segment\..+\.[0-9a-f]+\.\d+"),
    Segment("Open MPI 5", r"sm_segment\..+\.[0-9a-f]+\.\d+"),
    Segment("Open MPI", r"osc_(?:sm|rdma|ucx)\..+\.[0-9a-f]+\..+|open_mpi\.\d{4}"),
    Segment("MPICH", r"mpich_shar_tmp\w{6}|mpich_(?:shm|vci)_[0-9a-f]+_\d+"),
    Segment("Intel MPI", r"Intel_MPI_\w{6}"),
    Segment("UCX", r"ucx_shm_posix_[0-9a-f]+"),
    Segment("PSM", r"psm[23]_shm\..+"),
    Segment("libfabric", r"\d+:\d+:\d+"),
    Segment("NCCL", r"nccl-\w{6}"),
    Segment("PyTorch", r"torch_(\d+)_\d+(?:_\d+)?", OWNED, b"/libtorch"),
    Segment("joblib", r"joblib_memmapping_folder_(\d+)_.+", OWNED),
    Segment("joblib", r"sem\.loky-(\d+)-.+", OWNED),
    Segment("OpenMP", r"__KMP_REGISTERED_LIB_(\d+)(?:_\d+)?", OWNED),
    Segment("Python", r"psm_[0-9a-f]{8}|sem\.mp-.+", NEVER),
)
# These go to /tmp whatever TMPDIR says.
TMP_SEGMENTS = (Segment("Hydra", r"hydra_hwloc_xmlfile_\w{6}"), Segment("MPICH", r"mpich_shar_tmp\w{6}"))
# Open MPI 5 leaves this one after every singleton, even a clean one: its job number ends in 0000.
ROUTINE_SEGMENT = r"sm_segment\..+0000\.0"

SESSION_PREFIXES = ("ompi.", "prte", "prtrn.", "mpirun.", "mpiexec.", "pmix")
# One directory for all of a user's jobs, with these inside. Open MPI 5's singletons are under jf.0.
SHARED_SESSION = r"(?:ompi|prte)\.(?P<host>.+)\.{uid}"
INNER_SESSION = r"(?:pid|dvm)\.(?P<pid>\d+)|jf\.\d+|dvm"
SINGLETONS = "jf.0"
SESSION = r"(?:prterun|prte|prted|mpirun|mpiexec)\.(?P<host>.+)\.(?P<pid>\d+)\.{uid}"
# A person could have chosen such a name, so the contents have to look right too.
TERSE_SESSION = r"(?:ompi\.|prte\.|prtrn\.|prted\.|pmix-|pmix_dstor_(?:ds\d\d_)?)(?P<pid>\d+)"
CONTACT_FILE = "contact.txt"  # its second line is the owner's pid
HELD_SESSION_FILES = ("hwloc.sm", "pmix-gds-shmem", "smseg-", "smdataseg-", "initial-pmix_shared-segment")
SESSION_FILES = (*HELD_SESSION_FILES, CONTACT_FILE, "pmix.")
OUTPUT_FILES = "output-"  # debugging output, which Open MPI itself keeps

RUNTIME_LIBRARIES = rb"/lib(?:open-pal|prrte|pmix)[-.]"
MPI_LIBRARY = rb"/libmpi(?:ch|_\w+)?[-.]"

LAUNCHERS = (
    "mpirun",
    "mpiexec",
    "orterun",
    "prterun",
    "srun",
    "torchrun",
    "pt_elastic",
)  # how the name begins
DAEMONS = ("orted", "prte", "prted", "hydra_pmi_proxy", "orte-dvm", "orte-server")
CARRIERS = ("srun", "ssh")  # mpirun starts its daemons through these, and may end just before they do
DEATH_PIPE_OPTIONS = ("--singleton-died-pipe", "--keepalive")
LINK_ARGUMENTS = ("orte_hnp_uri", "prte_hnp_uri", "--control-port", "--usize")
LOCAL_PROXY_VARIABLES = ("HYDI_CONTROL_FD", "HYDRA_BSTRAP_UPSTREAM_FD")
REAPERS = ("systemd", "init", "tini", "dumb-init", "docker-init", "catatonit", "mpilaunch")
WORKER_NAMES = ("pt_data_worker",)
WORKER_ARGUMENTS = (
    "--multiprocessing-fork",
    "from multiprocessing.forkserver import",
    "loky.backend.popen_loky",
)
WATCHER, WITNESS, TRIAL = "mpl-watcher", "mpl-witness", "mpl-trial"
# These clean up after their clients and then end; killing them would leak what they look after.
HELPER_NAMES = ("torch_shm_manag", WATCHER, WITNESS, TRIAL)
HELPER_ARGUMENTS = ("resource_tracker import main", "semaphore_tracker import main")


def segments(profile: Profile) -> tuple[Segment, ...]:
    """The built-in kinds come first, so that no profile can make a NEVER kind removable."""
    return (
        *SEGMENTS,
        *(Segment("profile", _from_shell(pattern)) for pattern in profile["cleanup.held_segments"]),
        *(Segment("profile", _from_shell(pattern), OWNED) for pattern in profile["cleanup.owned_segments"]),
    )


def _from_shell(pattern: str) -> str:
    escaped = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return escaped.replace(r"\{pid\}", r"(?<!\d)(\d+)(?!\d)", 1)
