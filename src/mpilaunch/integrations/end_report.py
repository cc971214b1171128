"""How a launcher or an MPI library tells of a rank's end in a log. explain/log_events.py reads these."""

from typing import NamedTuple


class EndReport(NamedTuple):
    """The patterns' groups are any of rank, host, status, signal (a number), and name (the C library's or `SIGBUS`)."""

    phrase: str  # it always has this, so a part of a log without it needs no closer look
    word: str  # one of its rarer words in lower case, which is quicker to find than the phrase
    pattern: str  # of its only line, or of its first
    fields: tuple[str, ...] = ()  # the patterns of its further lines
    last_word: str = ""  # the pattern of a line that may come later, and gives the signal
    act: str = ""  # what the rank has done
    is_root: bool = False  # the launcher has timed the ranks' ends, and says that this came first
    is_notice: bool = False  # it tells of no rank yet, but says that the launcher is about to end them all
    follows_notice: bool = False  # a KILL that it tells of is the launcher's only if there has been such a notice
    status_may_be_signal: bool = False
