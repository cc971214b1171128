"""The variables that tie processes to a job, and that let another job undo its node-local values.

MPILAUNCH_JOB lists job ids, outermost first. MPILAUNCH_REPLACED is JSON, {name: [ours, theirs]},
written in hex because it must survive sbatch, ssh and launchers' quoting.
"""

from __future__ import annotations

import json
from collections.abc import Mapping

from mpilaunch.model.facts import Replaced

JOB = "MPILAUNCH_JOB"
REPLACED = "MPILAUNCH_REPLACED"
DEFAULTS = "MPILAUNCH_DEFAULTS"  # plan/environment.py describes it


def jobs(environ: Mapping[str, str]) -> list[str]:
    return [job for job in environ.get(JOB, "").split(":") if is_job_id(job)]


def is_disabled(environ: Mapping[str, str]) -> bool:
    return environ.get("MPILAUNCH_DISABLE", "0") not in ("", "0")


def is_job_id(text: str) -> bool:
    return len(text) == 12 and not text.strip("0123456789abcdef")


def encode(replaced: Replaced) -> str:
    return json.dumps(replaced, separators=(",", ":")).encode().hex()


def replaced(environ: Mapping[str, str]) -> Replaced:
    """An earlier launch's node-local values that are still as it left them."""
    try:
        pairs = json.loads(bytes.fromhex(environ[REPLACED])).items()
        return {
            name: (ours, theirs)
            for name, (ours, theirs) in pairs
            if environ.get(name) == ours and (theirs is None or "\0" not in theirs + name)
        }
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return {}
