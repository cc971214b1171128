"""Reading the options at the front of a command line, the way the program that owns them does.

A line that the program accepts is either read as the program reads it, or reading stops at a word that is reported
as unknown. A line that the program rejects may be read all the same (`--map_by` for `--map-by`): it fails either way.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from mpilaunch.model.program import ParsedOption


class Style(NamedTuple):
    """The spellings that an option parser accepts, beyond `-n 4` and `--name value`."""

    sign: str = "-"  # what an option begins with
    any_dashes: bool = False  # -name is --name, and --n is -n
    any_case: bool = False  # -NP is -np
    abbreviates: bool = False  # --part is --partition, if no other name begins so
    clusters: bool = False  # -lu is -l -u
    attaches: bool = False  # -n4 is -n 4; without clusters, only for a number
    equals: bool = True  # --name=value
    short_equals: bool = False  # the value of -n=4 is "4", not "=4"
    separator: bool = True  # -- ends the options
    assignments: bool = False  # -env A=B is -env A B, and so for -genv
    one_word: bool = False  # no option takes the next word, so none has to be listed
    unlisted_are_switches: bool = False


GETOPT = Style(abbreviates=True, clusters=True, attaches=True)
ARGPARSE = GETOPT._replace(short_equals=True)
UNABBREVIATED = ARGPARSE._replace(abbreviates=False)  # argparse with allow_abbrev=False, clap, CLI11


class Syntax(NamedTuple):
    """A program's options. Each list holds names without dashes, with - for _, separated by white space."""

    switches: str = ""
    values: str = ""  # options with one value
    pairs: str = ""  # options with two values
    optional: str = ""  # options whose value may be left out, and so is never the next word: --nice=5, -K1
    unreadable: str = ""  # options that exist, and so make abbreviations ambiguous, but count as unknown
    one_dash: str = ""  # long names that take one dash although the style has no any_dashes: -np
    number: str = ""  # the option that a bare number stands for: nice -19
    style: Style = GETOPT


class ParsedOptions(NamedTuple):
    options: tuple[ParsedOption, ...]
    at: int  # where the options end: at the unknown word, or else at the first operand
    unknown: str = ""


def read_options(syntax: Syntax, argv: tuple[str, ...], at: int, end: int) -> ParsedOptions:
    """Read the options in argv[at:end], up to the first operand or the first word that is not understood."""
    reader = _Reader(syntax)
    sign = syntax.style.sign
    options: list[ParsedOption] = []
    while at < end and argv[at].startswith(sign):
        if argv[at] == sign * 2 and syntax.style.separator:
            return ParsedOptions(tuple(options), at + 1)
        found = reader.word(argv[at], argv[at + 1 : end], at)
        if not found and syntax.style.unlisted_are_switches:
            found = [ParsedOption(argv[at].lstrip(sign), (), (argv[at],), at)]
        if not found:
            return ParsedOptions(tuple(options), at, argv[at])
        options += found
        at = occupied(found[0], found).stop
    return ParsedOptions(tuple(options), at)


def occupied(option: ParsedOption, options: Iterable[ParsedOption]) -> range:
    """The positions in argv that an option takes up, together with those of `options` that share its cluster."""
    following = sum(len(other.words) - 1 for other in options if other.at == option.at)
    return range(option.at, option.at + 1 + following)


class _Reader:
    def __init__(self, syntax: Syntax) -> None:
        self.syntax = syntax
        self.style = syntax.style
        self.optional = syntax.optional.split()
        self.counts = {
            **dict.fromkeys(syntax.switches.split() + self.optional, 0),
            **dict.fromkeys(syntax.values.split(), 1),
            **dict.fromkeys(syntax.pairs.split(), 2),
        }

    def word(self, word: str, following: tuple[str, ...], at: int) -> list[ParsedOption]:
        """The options that one word holds; none if any part of it is not understood."""
        two_dashes = word.startswith(self.style.sign * 2)
        body = word[2:] if two_dashes else word[1:]
        typed, equals, value = body.partition("=")
        typed = typed.replace("_", "-")
        if not typed:
            return []
        if self.style.one_word:
            return [ParsedOption(typed, (value,) if equals else (), (word,), at)]
        if self.syntax.number and body.isascii() and body.isdigit():
            return [ParsedOption(self.syntax.number, (word[1:],), (word,), at)]
        name = self._name(typed, two_dashes)
        if name:
            return self._named(name, word, (value,) if equals else (), following, at)
        return [] if two_dashes else self._letters(body, following, at)

    def _name(self, typed: str, two_dashes: bool) -> str:
        """The full name that a word stands for as a whole, if any."""
        if not two_dashes and not self.style.any_dashes:
            return typed if typed in self.syntax.one_dash.split() else ""
        names = [*self.counts, *self.syntax.unreadable.split()]
        if not self.style.any_dashes:
            names = [name for name in names if len(name) > 1]
        if typed in names:
            return typed
        if self.style.any_case and typed.lower() in names:
            return typed.lower()
        if self.style.abbreviates and (two_dashes or len(typed) > 1):
            matches = [name for name in names if name.startswith(typed)]
            if len(matches) == 1:
                return matches[0]
        return ""

    def _named(
        self, name: str, word: str, attached: tuple[str, ...], following: tuple[str, ...], at: int
    ) -> list[ParsedOption]:
        if name not in self.counts or (attached and not self.style.equals):
            return []
        if name in self.optional:
            return [ParsedOption(name, attached, (word,), at)]
        count = self.counts[name]
        if self.style.assignments and name in ("env", "genv"):
            first = (attached + following)[:1]
            if first and "=" in first[0]:
                variable, _, value = first[0].partition("=")
                return [ParsedOption(name, (variable, value), (word,) if attached else (word, *first), at)]
        elif attached and count != 1:
            return []
        taken = following[: count - len(attached)]
        if len(attached + taken) < count:
            return []
        return [ParsedOption(name, attached + taken, (word, *taken), at)]

    def _letters(self, letters: str, following: tuple[str, ...], at: int) -> list[ParsedOption]:
        """Short options: `-l`, `-n 4`, `-n4`, `-lN2`."""
        options: list[ParsedOption] = []
        while letters:
            name, letters = letters[0], letters[1:]
            if name not in self.counts:
                return []
            word, count = self.style.sign + name, self.counts[name]
            if letters and not self.style.clusters and not (self.style.attaches and count and letters.isdigit()):
                return []
            if letters and self.style.attaches and (count or name in self.optional):
                value = letters.removeprefix("=") if self.style.short_equals else letters
                return [*options, ParsedOption(name, (value,), (word + letters,), at)]
            if len(following) < count:
                return []
            values, following = following[:count], following[count:]
            options.append(ParsedOption(name, values, (word, *values), at))
        return options
