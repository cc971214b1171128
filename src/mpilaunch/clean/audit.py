"""The audit trail: one line of JSON for each kill and removal, and for a hook's trouble.

docs/monitoring.md describes the fields. Each line is written at once and in one piece, so that a hook which is
killed has logged all that it did, and the hooks of several jobs can share a file.
"""

from __future__ import annotations

import errno
import json
import os
import pwd
import stat
import syslog
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone

from mpilaunch import masking, units
from mpilaunch.model.enums import ItemKind
from mpilaunch.model.outcome import Item
from mpilaunch.text import printable, shortened


def open_file(path: str) -> int:
    """Raises OSError unless it is a file of its own. Root must not append to one that a user has put in its place."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    owners = (0, os.geteuid(), os.stat(os.path.dirname(path) or ".").st_uid)
    fd = os.open(path, flags, 0o640)
    found = os.fstat(fd)
    if stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and found.st_uid in owners:
        return fd
    os.close(fd)
    raise OSError(errno.EPERM, "It is a link, a special file or another user's", path)


def user_name(uid: int) -> str:
    with suppress(KeyError, OverflowError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


class Trail:
    def __init__(self, by: str, fd: int | None = None, *, job: str = "", uid: int | None = None) -> None:
        """Without a file, and whenever it cannot be written, lines go to syslog."""
        self._by, self._fd, self._job, self._uid = by, fd, job, uid

    def item(self, item: Item, job: str, dry_run: bool) -> None:
        """Of what is kept, only a job's own directories and what has caused an error are worth a line."""
        if not (item.removed or item.is_trouble or item.kind is ItemKind.JOB_DIRECTORY):
            return
        done, planned = ("killed", "would kill") if item.kind is ItemKind.PROCESS else ("removed", "would remove")
        verb = "kept" if not item.removed else planned if dry_run else done
        detail = f"pid {item.pid}" if item.pid else units.format_size(item.bytes)
        fields = {"kind": item.kind, "what": item.name, "pid": item.pid, "bytes": item.bytes, "proof": item.reason}
        self._write(verb.replace(" ", "-"), item.uid, job, fields, f"{verb} {item.name} ({detail}): {item.reason}")

    def note(self, message: str) -> None:
        self._write("note", self._uid, "", {}, message)

    def failure(self, message: str, *, by: str = "") -> None:
        self._write("failure", self._uid, "", {"by": by or self._by}, f"failed: {message}")

    def _write(self, event: str, uid: int | None, job: str, fields: Mapping[str, object], message: str) -> None:
        entry = {
            "version": 1,
            "time": datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "host": os.uname().nodename,
            "by": self._by,
            "event": event,
            "user": None if uid is None else user_name(uid),
            "uid": uid,
            "job": shortened(job or self._job) or None,  # a user's record may have named it
            **fields,
            "message": printable(masking.masked(message)),
        }
        line = json.dumps({name: _as_unicode(value) for name, value in masking.masked_document(entry).items()})
        if self._fd is not None:
            with suppress(OSError):
                if os.write(self._fd, f"{line}\n".encode()) > len(line):
                    return
        syslog.openlog("mpilaunch", 0, syslog.LOG_DAEMON)
        syslog.syslog(line)


def _as_unicode(value: object) -> object:
    """A file's name need not be UTF-8, and strict readers of JSON refuse the surrogates that stand for its bytes."""
    if not isinstance(value, str):
        return value
    return "".join(printable(char) if "\ud800" <= char <= "\udfff" else char for char in value)
