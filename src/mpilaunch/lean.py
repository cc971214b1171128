"""The few names of `typing` that exist at run time, without its cost.

Importing typing, and its compiling of every field's annotation, made up a sixth of a launch.
Type checkers see the real ones.
"""

from __future__ import annotations

from collections import namedtuple

__all__ = ["TYPE_CHECKING", "Any", "NamedTuple", "NoReturn", "TypeVar"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NamedTuple, NoReturn, TypeVar
else:
    Any = NoReturn = object
    TypeVar = str

    class _Fields(type):
        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = body["__annotations__"]
            made = namedtuple(name, fields, defaults=[body.pop(field) for field in fields if field in body])
            for attribute, value in body.items():
                setattr(made, attribute, value)
            return made

    class NamedTuple(metaclass=_Fields):
        pass
