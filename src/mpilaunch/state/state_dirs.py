"""The owner-checked `mpilaunch-UID` directories that hold records, caches and jobs' directories.

If someone else took the name, a random suffix is added: a fixed fallback could be taken too.
"""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from mpilaunch.model.enums import DirectoryKind
from mpilaunch.model.machine import STATE_BASES
from mpilaunch.state import marker
from mpilaunch.system import mounts


def _plain_name(uid: int) -> str:
    return f"mpilaunch-{uid}"


def is_state_dir(path: str, uid: int) -> bool:
    if os.path.basename(path).partition(".")[0] != _plain_name(uid):
        return False
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == uid and not found.st_mode & 0o022


def is_job_path(path: str) -> bool:
    """Whether this is, by its name, one of the directories that some job has for itself."""
    state_dir, name = os.path.split(path)
    return os.path.basename(state_dir).startswith("mpilaunch-") and marker.is_job_id(name.partition(".")[0])


def goes_with_a_job(tmpdir: str) -> bool:
    """Return whether it is a job's own directory, or leads through a job's short link."""
    parent = os.path.dirname(tmpdir.rstrip("/"))
    return is_job_path(tmpdir) or (is_job_path(parent) and parent.endswith(f".{DirectoryKind.LINK}"))


def existing(base: str, uid: int, *, thorough: bool = False) -> list[str]:
    """This user's state directories in base. Unless thorough, base is listed only if the plain name is taken."""
    plain = os.path.join(base, _plain_name(uid))
    found = [plain] if is_state_dir(plain, uid) else []
    if thorough or (not found and os.path.lexists(plain)):
        with suppress(OSError):
            names = sorted(name for name in os.listdir(base) if name.startswith(_plain_name(uid) + "."))
            found += [path for name in names if is_state_dir(path := os.path.join(base, name), uid)]
    return found


def choose(base: str, *, contested: bool = False) -> str:
    """The state directory to use in base, which may not exist yet."""
    uid = os.geteuid()
    found = existing(base, uid, thorough=contested)
    if found:
        return found[0]
    plain = os.path.join(base, _plain_name(uid))
    return f"{plain}.{os.urandom(4).hex()}" if contested or os.path.lexists(plain) else plain


def of_user(uid: int, *, thorough: bool = False) -> list[str]:
    """Those that may hold records, which are never put on a shared file system."""
    return [path for base in filter(mounts.is_local, STATE_BASES) for path in existing(base, uid, thorough=thorough)]


def own() -> str:
    """Return this user's first one, or "" if there is none yet."""
    return next(iter(of_user(os.geteuid())), "")


def make_private(path: str) -> None:
    """mkdir with mode 0700 whatever the umask; an existing directory is left as it is."""
    umask = os.umask(0o077)
    try:
        os.makedirs(path, 0o700, exist_ok=True)
    finally:
        os.umask(umask)


def make(path: str) -> None:
    """Raises FileExistsError if someone else got there first."""
    make_private(path)
    if not is_state_dir(path, os.geteuid()):
        raise FileExistsError(0, "it belongs to someone else, or others may write to it", path)
