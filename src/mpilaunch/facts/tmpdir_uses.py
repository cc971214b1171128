"""What a shell's command does with TMPDIR.

Any program may clear a directory that it is handed. So the few harmless uses of the whole directory are listed, and
every other counts as one that may empty it: an argument, `cd`, a pattern, a copy in another variable.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from mpilaunch.model.enums import Hint
from mpilaunch.model.program import TextHints

_PRINTERS = ("echo", "printf", "printenv", "ls")  # harmless unless their output is passed on
_HARMLESS = (":", "[", "[[", "test", "df", "du", "stat", "mkdir", "mktemp")
_VALUE = r"\$TMPDIR\b|\$\{TMPDIR\b[^}]*\}|\bprintenv TMPDIR\b"
# A path is below the directory if a name follows. A pattern may match everything, and a variable may be empty.
_WHOLE = re.compile(rf"""(?:{_VALUE})(?!"?/["']?(?:\.?\w|\$\$))""")
_NEW_PATH = re.compile(r"\$\(mktemp [^()]*\)")


def of_command(text: str, copies: Collection[str], *, is_passed_on: bool) -> TextHints:
    """Return the hints of one command. The copies are the variables that hold TMPDIR's value."""
    name = text.partition(" ")[0]
    is_harmless = name in _HARMLESS or (name in _PRINTERS and not is_passed_on)
    found = TextHints()
    if not is_harmless and _WHOLE.search(_NEW_PATH.sub("", text)):
        found = found.adding(Hint.MAY_EMPTY_TMPDIR)
    names = "|".join(copy for copy in copies if copy in text)
    variable = rf"\$(?:(?:{names})\b|\{{(?:{names})(?:%/|:?\?[^}}]*)?\}})"
    if not (names and re.search(variable, text)):
        return found
    if re.search(r"\bln +-\w*s", text):
        found = found.adding(Hint.LINKS_TO_TMPDIR)
    # A path below an unset TMPDIR is a path below /, and `cd` without one goes home.
    if re.search(rf"""{variable}"?[/*]|\b(?:cd|pushd) +"?{variable}|\{{TMPDIR:?\?""", text):
        return found.adding(Hint.READS_TMPDIR, Hint.NEEDS_TMPDIR)
    return found if re.match(r"(?:echo|printf) |\w+\+?=", text) else found.adding(Hint.READS_TMPDIR)


def of_text(text: str, copies: Collection[str]) -> TextHints:
    """Return the hints of lines that were not parsed, and may be commands or a program's input."""
    found = TextHints()
    for line in text.splitlines():
        if any(copy in line for copy in copies):
            found = found.joined(of_command(line.strip(), copies, is_passed_on=True))
    return found
