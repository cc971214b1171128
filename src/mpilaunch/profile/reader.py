"""Reading one profile file.

YAML is only composed, never constructed: values stay as typed (`NO`, `0700`, `12:30`), every key has
its line, and no tag can run code.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import yaml

from mpilaunch.errors import Error
from mpilaunch.model.request import Setting
from mpilaunch.profile import invisible, schema
from mpilaunch.text import shortened

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MAX_DEPTH = 16
_MAX_NODES = 50_000
_CHARACTERS_PER_NODE = 40  # text counts as nodes too, so that 2 MB of it reach the limit
_MAX_DIRECTIVES = 100  # the parser compares each with all the others
_MAX_FAULTS = 20
_Pairs = dict[str, tuple[yaml.Node, yaml.Node]]


def parse(data: bytes, path: str) -> dict[str, Setting]:
    """Raises one Error that lists the faults."""
    try:
        return _parse(data, path)
    except _TooLarge:
        raise
    except Error as error:
        culprits = invisible.culprits(data, lambda text: _faults(text, path))
        lines = [f"{path}:{line}: this line has {invisible.advice(char)}" for line, char in sorted(culprits)]
        raise Error(*(lines or error.lines)) from None


def _faults(text: str, path: str) -> tuple[str, ...]:
    try:
        _parse(text.encode(), path)
    except Error as error:
        return error.lines
    return ()


class _TooLarge(Error):
    """Such a file is not read a second time for a better message."""


def _parse(data: bytes, path: str) -> dict[str, Setting]:
    try:
        _check_size(data, path)
        root = yaml.compose(data, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        tab = any(b"\t" in text[: len(text) - len(text.lstrip())] for text in data.splitlines()[line : line + 1])
        # PyYAML splits its sentence in two, as in "expected a single document" and "but found another".
        said = ", ".join(shortened(part) for part in (error.context, error.problem) if part)
        problem = "a tab in the indentation; use spaces" if tab else f"not valid YAML: {said}"
        hint = "; inside { } or [ ], put a value that has brackets in quotes" if " flow " in said else ""
        raise Error(f"{path}:{line + 1}: {problem}{hint}") from None
    except yaml.YAMLError:
        raise Error(f"{path}: not a text file; save it as UTF-8") from None
    reader = _Reader(path)
    if root is not None:
        with suppress(_EnoughFaults):
            reader.visit("", root, root)
    version = reader.settings.get("version")
    if version and version.value != schema.VERSION:
        raise Error(
            f"{version.origin}: this mpilaunch reads profiles of version {schema.VERSION}, not {version.value};"
            " upgrade mpilaunch or correct the version"
        )
    if reader.faults:
        raise Error(*reader.faults)
    return reader.settings


def _check_size(data: bytes, path: str) -> None:
    """Before composing, which recurses. Aliases count as what they expand to."""
    if data.replace(b"\0", b"").count(b"%TAG") > _MAX_DIRECTIVES:  # the NUL bytes are those of UTF-16
        raise _TooLarge(f"{path}: too many %TAG directives for a profile")
    count = 0
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(data, _LOADER):
        size = sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else _size(event)
        count += size
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = size
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = _MAX_NODES  # until it is closed, an alias to it is endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        if len(opened) > _MAX_DEPTH or count > _MAX_NODES:
            what = "nested too deeply" if len(opened) > _MAX_DEPTH else "too large once its aliases are expanded"
            line = event.start_mark.line if event.start_mark else 0
            raise _TooLarge(f"{path}:{line + 1}: {what} for a profile")


def _size(event: yaml.Event) -> int:
    characters = sum(len(getattr(event, field, None) or "") for field in ("value", "tag"))
    return 1 + characters // _CHARACTERS_PER_NODE


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


class _EnoughFaults(Exception):
    """Finding a suggestion for each of thousands of keys would be slow, and nobody would read them."""


class _Reader:
    def __init__(self, path: str) -> None:
        self.path = path
        self.settings: dict[str, Setting] = {}
        self.faults: list[str] = []

    def _place(self, node: yaml.Node) -> str:
        return f"{self.path}:{node.start_mark.line + 1}"

    def _fault(self, node: yaml.Node, message: str) -> None:
        if len(self.faults) == _MAX_FAULTS:
            self.faults.append(f"{self._place(node)}: more faults follow; mend those above first")
            raise _EnoughFaults
        self.faults.append(f"{self._place(node)}: {shortened(message)}")

    def visit(self, dotted: str, key: yaml.Node, node: yaml.Node) -> None:
        is_section = not dotted or dotted in schema.SECTIONS
        if is_section and isinstance(node, yaml.MappingNode):
            for name, (inner, value) in self._pairs(node).items():
                if dotted or not name.startswith("x-"):  # x- keys are a place for anchors
                    self.visit(f"{dotted}.{name}" if dotted else name, inner, value)
        elif _is_null(node) and (is_section or (dotted in schema.KEYS and not node.value)):
            pass
        elif not dotted:
            self._fault(node, "a profile is a mapping, with lines such as 'extends: gpu-node'")
        else:
            self._leaf(schema.canonical(dotted), key, node)

    def _leaf(self, dotted: str, key: yaml.Node, node: yaml.Node) -> None:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        try:
            if not all(isinstance(item, yaml.ScalarNode) for item in items):
                schema.kind_of(dotted)
                raise ValueError(f"{dotted}: takes plain values; put text with ':' or '{{' in quotes")
            typed = [item.value for item in items] if isinstance(node, yaml.SequenceNode) else node.value
            if dotted in self.settings:
                raise ValueError(f"'{dotted}' is repeated; it is also at {self.settings[dotted].origin}")
            self.settings[dotted] = Setting(schema.convert(dotted, typed), self._place(key))
        except ValueError as error:
            self._fault(key, str(error))

    def _pairs(self, node: yaml.MappingNode) -> _Pairs:
        own: _Pairs = {}
        merged: _Pairs = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self._fault(key, "a key must be a plain word")
            elif key.tag == "tag:yaml.org,2002:merge":
                for source in self._merge_sources(value):
                    for name, pair in self._pairs(source).items():
                        merged.setdefault(name, pair)
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                self._fault(key, f"'{key.value}' is repeated; merge it with the one on line {first}")
            else:
                own[key.value] = (key, value)
        return merged | own

    def _merge_sources(self, node: yaml.Node) -> Iterator[yaml.MappingNode]:
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if isinstance(source, yaml.MappingNode):
                yield source
            else:
                self._fault(source, "'<<' merges mappings only")
