"""The console blocks of the tutorial and the guides, as commands to run and patterns for what they print."""

import re

# Each command has a shell of its own, so the variables and the status pass through a file.
KEEPING_STATE = """set -a; [ ! -e .state ] || . ./.state; (exit ${{status:-0}})
{{ {command}
}} 2>&1; status=$?; export -p >.state"""
# Wherever a page shows one of these, any other of its kind may be printed.
VARYING = (
    r"\b\d+(?:\.\d+)? ?(?:ms|s|m)\b",  # a duration
    r"\d{4}-\d\d-\d\d \d\d:\d\d",
    r"on \d+ [A-Z][a-z]{2}\b",  # a day
    r"\b[0-9a-f]{12}\b",  # a job's id
    r"pid \d+",
    r"log:\d+",
    r"\.\d+\.[0-9a-f]+\.\d+\b",  # the end of a segment's name
    r"(?<=\S)  +",  # the gap between two columns
)
_ELLIPSIS = r"\.\.\.\n?"


def commands(page):
    """Return each `$` line of the console blocks, with the lines that follow it."""
    blocks = re.findall(r"^```console\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    steps = [step for block in blocks for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]]
    return [step.partition("\n")[::2] for step in steps]


def pattern(shown):
    """Return a pattern for the output that a page shows. Three dots stand for anything."""
    parts, end = [], 0
    for found in re.finditer("|".join(f"({kind})" for kind in (_ELLIPSIS, *VARYING)), shown):
        parts += [re.escape(shown[end : found.start()]), (".*", *VARYING)[found.lastindex - 1]]
        end = found.end()
    return re.compile("".join(parts) + re.escape(shown[end:]), re.DOTALL)
