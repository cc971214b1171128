"""The owner-checked `mpilaunch-UID` directories that hold records, caches and jobs' directories.

If someone else took the name, a random suffix is added: a fixed fallback could be taken too.
"""

from __future__ import annotations

import os
import stat
from contextlib import suppress

# Records go in the first of these that works, whatever the profile, so that any later run finds them.
STATE_BASES = ("/tmp", "/var/tmp", "/dev/shm")


def _plain_name(uid: int) -> str:
    return f"mpilaunch-{uid}"


def is_home(path: str, uid: int) -> bool:
    if os.path.basename(path).partition(".")[0] != _plain_name(uid):
        return False
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == uid and not found.st_mode & 0o022


def existing(base: str, uid: int, *, thorough: bool = False) -> list[str]:
    """This user's homes in base. Unless thorough, base is listed only if the plain name is taken."""
    plain = os.path.join(base, _plain_name(uid))
    found = [plain] if is_home(plain, uid) else []
    if thorough or (not found and os.path.lexists(plain)):
        with suppress(OSError):
            names = sorted(name for name in os.listdir(base) if name.startswith(_plain_name(uid) + "."))
            found += [path for name in names if is_home(path := os.path.join(base, name), uid)]
    return found


def choose(base: str, *, contested: bool = False) -> str:
    """The home to use in base, which may not exist yet."""
    uid = os.geteuid()
    found = existing(base, uid, thorough=contested)
    if found:
        return found[0]
    plain = os.path.join(base, _plain_name(uid))
    return f"{plain}.{os.urandom(4).hex()}" if contested or os.path.lexists(plain) else plain


def state_homes(uid: int, *, thorough: bool = False) -> list[str]:
    return [home for base in STATE_BASES for home in existing(base, uid, thorough=thorough)]


def make_private(path: str) -> None:
    """mkdir with mode 0700 whatever the umask; an existing directory is left as it is."""
    umask = os.umask(0o077)
    try:
        os.makedirs(path, 0o700, exist_ok=True)
    finally:
        os.umask(umask)


def make(home: str) -> None:
    """Raises FileExistsError if someone else got there first."""
    make_private(home)
    if not is_home(home, os.geteuid()):
        raise FileExistsError(0, "it belongs to someone else, or others may write to it", home)
