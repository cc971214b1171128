"""What the catalogue knows about one kind of failure."""

from enum import IntEnum
from typing import NamedTuple


class Role(IntEnum):
    """Its part in the story of a failure. The more telling comes first."""

    CAUSE = 0
    SYMPTOM = 1  # it says how the job failed, but not why
    ASIDE = 2  # jobs often survive it
    SEQUEL = 3  # it follows another failure


class Rule(NamedTuple):
    what: str
    why: str
    fix: str  # a finding replaces this when it can be more exact
    # Phrases in a log, compared without case or spaces; "..." stands for up to 200 characters.
    signs: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()  # the same, for phrases that have other causes too, such as a bug in the program
    role: Role = Role.CAUSE
    # A fix that only says how to go about it is shown by `explain RULE`, and not with a finding.
    is_fix_a_step: bool = True
