"""Whether a file is the segment that its name suggests. A person may call a file `nccl-output`, or `12:30:45`.

A name counts only where it has fields that nobody would type, such as the owner's uid beside a long number.
Any other file must have been made the way that all these libraries make a segment: with mode 0600, as a
block of zeros into which they write counters and pointers. Neither sign is enough alone, since a person's
umask may be 077 and a person's array may be full of zeros.

A person can also hit on a telling name, such as `nccl-dec024`. So lines of text never count as a segment.
"""

from __future__ import annotations

import os
import re
import stat

from mpilaunch.clean import walk
from mpilaunch.model.leftovers import Segment

_HEAD_BYTES = 4096
_PADDING = bytes(32)  # counters are kept a cache line apart
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x1a]")  # bytes that no text has, not even a coloured log
_SIGNATURE = re.compile(rb"[A-Za-z]{2}")  # as at the start of zip, tar, NumPy, HDF5 and ELF files


def is_segment(path: str, status: os.stat_result, kind: Segment) -> bool:
    if kind.is_trusted:
        return True
    try:
        head = _head(path, status)
    except OSError:
        return False
    if _is_text(head):
        return False
    return _has_telling_name(os.path.basename(path), status.st_uid, kind) or _is_made_like_one(head, status)


def _head(path: str, status: os.stat_result) -> bytes:
    if not stat.S_ISREG(status.st_mode):
        return b""
    with walk.opened(None, path, status) as fd:
        return os.read(fd, _HEAD_BYTES)


def _is_text(head: bytes) -> bool:
    """XML is left out, since a launcher shares the node's topology with its ranks in that form."""
    return b"\n" in head and not _CONTROL.search(head) and not head.startswith(b"<?xml")


def _has_telling_name(name: str, uid: int, kind: Segment) -> bool:
    if not kind.telling:
        return True
    hit = re.fullmatch(kind.telling.replace("{uid}", str(uid)), name, re.ASCII)
    if hit and "random" in hit.groupdict():
        return _looks_generated(hit["random"])
    return bool(hit)


def _looks_generated(text: str) -> bool:
    """A jumble of both cases, or a hexadecimal number. Words, `run001`, `8xH100` and dates are neither."""
    classes = [(char.islower(), char.isupper()) for char in text]
    changes = sum(first != second for first, second in zip(classes, classes[1:]))
    is_jumble = changes >= 4 and text not in (text.lower(), text.upper())
    is_hexadecimal = not text.strip("0123456789abcdef") and sum(map(str.isalpha, text)) >= 3
    return is_jumble or is_hexadecimal


def _is_made_like_one(head: bytes, status: os.stat_result) -> bool:
    return stat.S_IMODE(status.st_mode) == 0o600 and _PADDING in head and not _SIGNATURE.search(head[:4])
