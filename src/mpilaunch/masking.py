"""Hiding secrets. All that mpilaunch prints or writes for a reader passes through here, before it is shortened.

A secret is known in three ways: by the name that it is given under (`DB_PASS=…`, `--token …`), by its shape
(`hf_…`, a URL's password), and by being the value of such a name in this process's variables, arguments or profile.
The last catches it wherever it turns up, as in an exception's text. A secret with none of the three is not found.

Hiding too much has a cost too, so a name is read word by word: TOKENIZERS_PARALLELISM and --max-tokens are no
secrets. Other users choose some of the texts that root prints, so every pattern must take linear time.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any

HIDDEN = "(hidden)"

# A name's word that holds one of these makes it a secret's.
_SURE_STEMS = ("passw", "passphrase", "secret", "credential", "apikey", "accesskey", "privatekey", "authkey")
# These have other meanings too. In a variable's name they count anywhere, and in any other name only at its end.
_LIKELY_WORDS = frozenset(
    "key keys token pass pwd pw auth authorization bearer cookie creds dsn jwt pat sas webhook".split()
)
_LIKELY_ENDINGS = ("token", "apitokens", "dbpass", "dbpwd", "sshpass", "sshkey", "licensekey", "masterkey")
# With one of these, a likely word has its other meaning.
_OTHER_MEANINGS = frozenset(
    """backward batch bos cache chunk cls column config content data dataset dict end eos field first forward group
    hash image index input json label last mask max metric min model monitor multi num one output pad partition per
    primary prompt pub public second sep single sort special split start state stop target text two unk""".split()
)
# What stands before these words still names a secret: MODEL_API_KEY.
_QUALIFIERS = frozenset("access api app auth client db hub license private secret".split())
# A name that ends in one of these says something about a secret.
_DESCRIPTIONS = frozenset(
    """budget count dim dir disable enable enabled endpoint env file format helper len length limit method mode name
    path provider required size sock timeout type""".split()
)
_SWITCHES = frozenset("ask disable enable no skip use with without".split())  # --use-auth-token takes no value
_PLAIN_VALUES = frozenset("... auto default disabled enabled false no none null off on true unset value yes".split())
_QUERY_NAMES = frozenset(("key", "sig", "signature", "x-amz-signature", "x-goog-signature", "code"))
# After one of these come a name and its value, as two words.
_PAIR_OPTIONS = r"(?:--?(?:g?env|g?o?mca|prtemca|pmixmca)|setenv)"
# In each of these, the first group is the secret.
_AFTER_WORDS = (
    r"\b(?:curl|wget) [^\n]{0,200}?(?:-u|--user)[ =]['\"]?[\w.@-]{1,99}:([^\s'\"]+)",
    r"\b(?:wandb login(?: --relogin)?|sshpass -p) +([^\s'\"$-][^\s'\"]{3,})",
)
_SHAPES = (
    r"://(?!git@)([^\s/?#'\"]{1,1024})@",
    r"://([^\s/:@]{0,256}:(?!\d+(?:[/?#\s]|$))[^\s@'\"]{1,256})@",  # a password with a slash
    r"(?i:\b(?:bearer|authorization: *(?:basic|token)) +)((?=[A-Za-z]{0,99}[\d_.+/=-])[\w.~+/=-]{8,})",
    *_AFTER_WORDS,
    r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)",
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----((?:[^-]|-(?!----))+)",
    r"(?<![\w-])((?:hf|gh[pousr]|npm|[rs]k_live)_[A-Za-z0-9]{20,}|(?:github_pat|wandb_v1)_\w{20,})",
    r"(?<![\w-])((?:sk|glpat|nvapi|pypi|xox[abeprs])-(?=[\w-]{0,99}?[A-Za-z0-9]{20})[\w-]{20,})",
    r"(?<![\w-])(A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}|dapi[0-9a-f]{32}|ya29\.[\w-]{20,})",
    r"(?<![\w.-])(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)",  # a JSON web token
)
_NAME = r"-{0,2}[A-Za-z_][\w.-]{0,99}"
_NAMING = rf"(?<![\w.-])(?:{_PAIR_OPTIONS} +(?P<pair>{_NAME}) +|(?P<name>{_NAME})(?P<sign>=|['\"]?: *| = | +))"
_QUOTED = {"'": r"""(?:[^']|'"'"')+""", '"': r"""(?:[^"\\]|\\.)+"""}
_UNQUOTED = r"""(?:(?![,;&][\w-]{1,99}=|[,;]?(?:\s|$))[^'"`])+"""
_GENERATED = r"(?=[\w+=-]{0,99}?(?=[A-Za-z]{0,99}\d)(?=\d{0,99}[A-Za-z])[A-Za-z\d]{20})[\w+=-]{20,}"
_SHORTEST, _UNMISTAKABLE = 4, 8  # a value shorter than the second is hidden only where it is a whole word
_OWN_WORDS = ("rule", "version")  # fields of JSON that programs compare

_learnt: list[Mapping[str, object]] = []
_own_secrets: dict[str, None] | None = None


def learn(values: Mapping[str, object]) -> None:
    """Hide the secrets among these variables, or profile keys, in all later output."""
    global _own_secrets
    if values not in _learnt:
        _learnt.append(dict(values))
        _own_secrets = None


class _Secrecy(Enum):
    """What a name says of its value."""

    NONE = auto()
    POSSIBLE = auto()  # it has a secret's word, as MODEL_TOKEN does, so a value that looks generated is one
    CERTAIN = auto()


def is_secret(name: str) -> bool:
    """Whether a variable, an option or a key of that name holds a secret."""
    return _secrecy(name) is _Secrecy.CERTAIN


_DIRECTORIES = ("PWD", "_MPL_PWD", "_MPL_OLDPWD")  # bin/mpilaunch makes those copies


@lru_cache(maxsize=4096)
def _secrecy(name: str) -> _Secrecy:
    own = name.rpartition(".")[2].lstrip("-")
    words = _words_of(own)
    if words and own not in _DIRECTORIES and words[-1] not in _DESCRIPTIONS:
        if any(stem in word for word in words for stem in _SURE_STEMS):
            return _Secrecy.CERTAIN
        for at in range(len(words)) if own.isupper() else [len(words) - 1]:
            is_qualified = at > 0 and words[at - 1] in _QUALIFIERS
            is_likely = words[at] in _LIKELY_WORDS or words[at].endswith(_LIKELY_ENDINGS)
            if is_likely and (is_qualified or _OTHER_MEANINGS.isdisjoint(words)):
                return _Secrecy.CERTAIN
    has_word = any(word in _LIKELY_WORDS or word == "api" for word in _words_of(name))
    return _Secrecy.POSSIBLE if has_word else _Secrecy.NONE


def _is_generated_key(name: str, value: str) -> bool:
    return _secrecy(name) is not _Secrecy.NONE and bool(re.fullmatch(_GENERATED, value))


def _words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def holds_secret(name: str, value: str) -> bool:
    """Whether that value is a secret or has one in it, whatever else is known."""
    return _is_secret_pair(name, value) or any(_spans(value))


def _is_secret_pair(name: str, value: str) -> bool:
    if _is_generated_key(name, value):
        return True
    if not is_secret(name) or not value or value.lower() in _PLAIN_VALUES or value.startswith(HIDDEN):
        return False
    is_count = len(value) < _SHORTEST and value.isdigit()
    return not is_count and not re.fullmatch(r"\$(?:[A-Z_][A-Z\d_]*|\{\w+\}|\(.*)", value)


def masked(text: str, environ: Mapping[str, str] | None = None, argv: Sequence[str] = ()) -> str:
    """Return the text without secrets: our own, and those among the variables and arguments of its source."""
    return _masked(text, _known(environ, argv))


def masked_value(name: str, value: str) -> str:
    """Return what may be shown of a variable's or a key's value."""
    return HIDDEN if _is_secret_pair(name, value) else masked(value)


def masked_words(argv: Sequence[str], environ: Mapping[str, str] | None = None) -> list[str]:
    """Return a command line without secrets. Unlike a text, it shows where a value with spaces ends."""
    known, starts = _known(environ), dict(_secret_words(argv))
    shown = [word[: starts[at]] + HIDDEN if at in starts else _masked(word, known) for at, word in enumerate(argv)]
    # Some shapes span several words, as `curl -u name:password` does.
    for at in range(1, len(shown)):
        before = " ".join(shown[max(at - 3, 0) : at]) + " "
        for shape in _AFTER_WORDS:
            found = re.search(shape, before + shown[at])
            if found and found.start(1) >= len(before) and not found[1].startswith("$"):
                shown[at] = shown[at][: found.start(1) - len(before)] + HIDDEN
    return shown


def command_line(argv: Sequence[str]) -> str:
    """Return it quoted for a shell. A secret that one of the user's variables holds is written as that variable."""
    return " ".join(map(_pastable, argv, masked_words(argv)))


def _pastable(word: str, shown: str) -> str:
    before, hidden, after = shown.partition(HIDDEN)
    if word == shown or not hidden:
        return shlex.quote(shown)
    names = [name for name, value in os.environ.items() if before + value + after == word and name.isidentifier()]
    name = next(filter(str.isupper, names), "")
    return f'{before and shlex.quote(before)}"${name}"{after and shlex.quote(after)}' if name else shlex.quote(shown)


def masked_document(value: Any) -> Any:
    """Return what is to be written as JSON, without secrets."""
    return _masked_document(value, _known(None))


def _masked_document(value: Any, known: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {key: part if key in _OWN_WORDS else _masked_document(part, known) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [_masked_document(part, known) for part in value]
    return _masked(value, known) if type(value) is str else value  # an enum's word is ours


def _known(environ: Mapping[str, str] | None, argv: Sequence[str] = ()) -> list[str]:
    """The secret values, the longest first, since one may hold another."""
    global _own_secrets
    if _own_secrets is None:
        found = [secret for values in (os.environ, *_learnt) for secret in _secrets_among(values)]
        found += _secret_arguments(sys.argv)
        _own_secrets = dict.fromkeys(form for secret in found for form in _forms(secret))
    theirs = [form for secret in (*_secrets_among(environ or {}), *_secret_arguments(argv)) for form in _forms(secret)]
    return sorted({*_own_secrets, *theirs}, key=len, reverse=True)


def _secret_arguments(argv: Sequence[str]) -> list[str]:
    """A plain word after an option such as --key may well be none, and would be hidden all over."""
    found = [argv[at][start:] for at, start in _secret_words(argv)]
    found += [word[start:end] for word in argv for start, end in _spans(word)]
    found += [secret for word in argv for secret in _secrets_among({"": word})]  # a URL's password by itself
    return list(filter(_looks_random, found))


def _secrets_among(values: Mapping[str, object]) -> Iterator[str]:
    for name, value in values.items():
        if not isinstance(value, str):
            continue
        if _is_secret_pair(name, value):
            yield value
        if "://" in value:
            passwords = (value[start:end].split(":", 1)[-1] for start, end in _spans(value))
            yield from filter(_looks_random, passwords)


def _forms(secret: str) -> set[str]:
    """As it is, line by line, and as Python's repr, a shell and a URL write it."""
    in_url = re.sub(rb"[^\w.~-]", lambda found: b"%%%02X" % found[0][0], secret.encode(errors="replace")).decode()
    lines = [line.strip() for line in secret.splitlines() if _looks_random(line) and len(line) >= 2 * _UNMISTAKABLE]
    forms = {secret, secret.strip(), repr(secret)[1:-1], secret.replace("'", "'\"'\"'"), in_url, *lines}
    return {form for form in forms if len(secret) >= _SHORTEST <= len(form) and form not in HIDDEN}


def _looks_random(value: str) -> bool:
    """Whether it is more than a word or a number, as all but the poorest passwords are."""
    return len(value) >= 6 and not re.fullmatch(r"[A-Z]?[a-z_ -]{0,14}[.,:;]?|[\d.]+", value)


def _masked(text: str, known: Iterable[str]) -> str:
    for secret in known:
        if secret in text and len(secret) >= _UNMISTAKABLE:
            text = text.replace(secret, HIDDEN)
        elif secret in text:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", HIDDEN, text)
    parts, done = [], 0
    for start, end in sorted(_spans(text)):
        if start >= done:
            parts += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the text has a secret that its shape or its name gives away."""
    for shape in _SHAPES:
        yield from (found.span(1) for found in re.finditer(shape, text) if not found[1].startswith("$"))
    naming, at = re.compile(_NAMING), 0
    while found := naming.search(text, at):
        span = _named_value(text, found)
        at = span[1] if span else found.end()
        if span:
            yield span


def _named_value(text: str, found: re.Match[str]) -> tuple[int, int] | None:
    """Where the value after a name is, if that is a secret."""
    name, sign, start = found["pair"] or found["name"], (found["sign"] or "").strip(), found.end()
    before = text[found.start() - 1 : found.start()]
    is_in_query = sign == "=" and before in ("?", "&") and name.lower() in _QUERY_NAMES
    if not is_in_query and _secrecy(name) is _Secrecy.NONE:
        return None
    # A shell's quotes may be around the name too: 'NAME=two words'.
    rest = re.compile(_QUOTED[before]).match(text, start) if sign == "=" and before in _QUOTED else None
    if not rest and (quote := text[start : start + 1]) in _QUOTED:
        start += 1
        rest = re.compile(_QUOTED[quote]).match(text, start)
    if not (rest := rest or re.compile(_UNQUOTED).match(text, start)):
        return None
    end = rest.end()
    secret = text[start:end]
    if is_in_query:
        return None if secret.startswith(HIDDEN) or len(secret) < _SHORTEST else (start, end)
    if found["pair"] or (sign.startswith(("'", '"')) and name != "key"):
        is_given = True
    elif not sign:
        is_given = _takes_secret(name, secret)
    else:  # prose has colons, and Python has sorted(key=len)
        is_given = (sign == "=" and name != "key") or (_looks_random(secret) and name.lower() not in ("key", "keys"))
    return (start, end) if is_given and _is_secret_pair(name, secret) else None


def _takes_secret(option: str, following: str) -> bool:
    is_option = option.startswith("-") and _SWITCHES.isdisjoint(_words_of(option))
    if following.startswith("-"):
        return False
    return _is_secret_pair(option, following) if is_option else _is_generated_key(option, following)


def _secret_words(argv: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The position of each word that ends in a secret, and where in the word that begins."""
    for at, word in enumerate(argv):
        earlier, previous = ["", "", *argv[max(at - 2, 0) : at]][-2:]
        is_of_pair = re.fullmatch(_PAIR_OPTIONS, earlier) and "=" not in previous and _is_secret_pair(previous, word)
        is_script = re.fullmatch(r"-[a-z]?c|--wrap", previous)
        if is_of_pair or (re.fullmatch(_NAME, previous) and _takes_secret(previous, word)):
            yield at, 0
        elif not is_script:
            # The second form is that of --env=NAME=value.
            forms = (re.match(rf"{option}({_NAME})=", word) for option in ("", r"--[\w-]+="))
            starts = [named.end() for named in forms if named and _is_secret_pair(named[1], word[named.end() :])]
            yield from ((at, start) for start in starts[:1])
