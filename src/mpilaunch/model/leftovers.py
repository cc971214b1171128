"""Descriptions of what jobs leave behind, which integrations give and cleaning uses."""

from typing import NamedTuple

from mpilaunch.model.enums import Word
from mpilaunch.model.machine import SHM

MKSTEMP = r"(?P<random>[A-Za-z0-9]{6})"


class Proof(Word):
    """What shows that a segment is dead."""

    HELD = "held"  # its creator keeps it open or mapped from the start, so it is dead once nobody does
    OWNED = "owned"  # the pid in its name must be dead too
    NEVER = "never"


class Readers(Word):
    """Who may yet open a segment after its creator has died. clean/survey_readers.py gives the reasons."""

    NOBODY = "nobody"
    REGISTERED = "registered"  # only the clients of a process that keeps a list of such files
    WORKERS = "workers"  # those, and the creator's orphaned workers
    ANYONE = "anyone"


class WorkerActivity(Word):
    """What a worker whose parent is dead is doing. clean/survey_workers.py has the proofs."""

    WORKING = "working"  # or it is not known to be idle
    LOADING = "loading"  # a data loader's, which is finishing a batch
    QUIET = "quiet"  # it will count as dormant if it stays so
    DORMANT = "dormant"
    BLOCKED = "blocked"


class Action(Word):
    """What is done with a process that outlives its job's command."""

    END = "end"
    WAIT = "wait"  # it may well end by itself, or become a leftover, in a moment
    KEEP = "keep"


class Shape(Word):
    """Which of the patterns in `Sessions` a directory fits."""

    SHARED = "shared"
    OWNED = "owned"
    TERSE = "terse"
    SINGLETON = "singleton"


class Whereabouts(Word):
    """Where a recorded job ran. Its pids mean something to us only if that was here."""

    HERE = "here"
    EARLIER_BOOT = "earlier boot"
    OTHER_NAMESPACE = "namespace"
    OTHER_HOST = "host"


class Segment(NamedTuple):
    library: str
    pattern: str  # for OWNED kinds, its one group is the owner's pid
    proof: Proof = Proof.HELD
    readers: Readers = Readers.NOBODY
    registrar: bytes = b""  # a pattern in the command line of the process that keeps a list of these files
    directory: str = SHM
    routine: str = ""  # the pattern of those that even a healthy job leaves
    is_sized_first: bool = False  # its size is set before its pages are reserved, so a full disk leaves it hollow
    # Where a person could choose a name that fits `pattern`: the names that nobody would choose. It may hold
    # `{uid}` for the file's owner, and a group `random` for what mkstemp fills in. See clean/survey_files.py.
    telling: str = ""
    may_be_directory: bool = False
    is_trusted: bool = False  # a profile names it, so its contents do not matter


class Sessions(NamedTuple):
    """A library's session directories. Patterns may hold `{uid}`, and the groups `host` and `pid`."""

    prefixes: tuple[str, ...]  # how all their names begin
    shared: str  # one directory for all of a user's jobs
    shared_name: str  # the same as a template, with `{host}` and `{uid}`
    inner: str  # one job's directory in that
    singletons: str  # the name of the inner directory that holds a directory for each singleton
    singleton_segment: str  # a singleton's segment; its group is that directory's number, in hex
    owned: str  # one job's directory
    terse: str  # the same, under a name that a person could have chosen too
    contact_file: str  # its second line is the owner's pid
    held_files: tuple[str, ...]  # how the names of files begin that the owner keeps open or mapped
    other_files: str  # the pattern of further files that only a session directory has
    output_files: str  # debugging output, which the library itself keeps
    runtime_libraries: bytes  # one of these is loaded by any process that may use such a directory
