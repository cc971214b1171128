"""What `doctor` finds out about a node as a whole: its disks, its hooks, and every user's leftovers."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from mpilaunch.clean import audit, clean_all
from mpilaunch.doctor import site
from mpilaunch.doctor.examination import Report
from mpilaunch.model.finding import weigh
from mpilaunch.model.machine import SHM
from mpilaunch.model.request import Profile
from mpilaunch.model.site import HookFailures, Space
from mpilaunch.plan import places
from mpilaunch.slurm_hooks import hook_failures, hook_status
from mpilaunch.system import files, mounts

_LEFTOVER_RULES = ("orphan-processes", "shm-leftovers")
_LIBRARY_BYTES = 2**28


class Health(NamedTuple):
    report: Report  # with the findings of the rest
    spaces: list[Space]
    hook_failures: dict[str, HookFailures]
    library_digest: str


def examine(report: Report, environ: Mapping[str, str], profile: Profile, *, all_users: bool) -> Health:
    here, spaces, failures = report.facts.host, list(_spaces(profile, environ)), hook_failures.read()
    found = [
        *site.full_disks(spaces, is_root=here.uid == 0),
        *(hook_status.failed_runs(failures) if here.uid == 0 else ()),
    ]
    # A full disk is the cause of what a launch would say about it.
    superseded = {finding.rule for finding in found if finding.rule == "shm-too-small"}
    if all_users:
        scope = clean_all.scope(profile, environ)._replace(older_than=0, all_users=True)
        dead = [item for item in clean_all.clean(here, scope, dry_run=True) if item.removed]
        found += site.everyones_leftovers(dead, {item.uid: audit.user_name(item.uid) for item in dead})
        report, superseded = report._replace(leftovers=dead), {*superseded, *_LEFTOVER_RULES}
    findings = [fault._replace(hosts=(here.name,)) for fault in found]
    findings += [finding for finding in report.findings if finding.rule not in superseded]
    digest = hashlib.sha256(files.head(report.library.path, _LIBRARY_BYTES)).hexdigest() if report.library else ""
    return Health(report._replace(findings=weigh(findings, profile.table("rules"))), spaces, failures, digest)


def _spaces(profile: Profile, environ: Mapping[str, str]) -> Iterator[Space]:
    """A job that never calls mpilaunch needs /tmp and /dev/shm, and any other the first candidate for TMPDIR."""
    named = [places.expand(candidate, environ) for candidate in profile["tmpdir.candidates"]]
    candidates = [path for path in named if path and mounts.is_local(path) and os.path.isdir(path)]
    for path in filter(mounts.answers, dict.fromkeys(["/tmp", SHM, *candidates])):
        with suppress(OSError):
            found = os.statvfs(path)
            # Root may use the blocks that are reserved for it, but users' jobs may not.
            yield Space(
                path,
                size=found.f_blocks * found.f_frsize,
                free=found.f_bavail * found.f_frsize,
                wanted=profile["shm.min_free" if path == SHM else "tmpdir.min_free"],
                lacks_inodes=bool(found.f_files) and not found.f_favail,
                is_read_only=bool(found.f_flag & os.ST_RDONLY),
                is_needed=path in ("/tmp", SHM, *candidates[:1]),
            )
