"""The few names of `typing` that exist at run time, without its cost.

Importing typing, and compiling code for each named tuple and each of its fields, takes as long as
starting Python. Type checkers see the real ones, so they also check every call.
"""

from __future__ import annotations

from operator import itemgetter

__all__ = ["TYPE_CHECKING", "Any", "NamedTuple", "NoReturn", "TypeVar"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NamedTuple, NoReturn, TypeVar
else:
    Any = NoReturn = object
    TypeVar = str

    class NamedTuple(tuple):
        def __init_subclass__(cls):
            cls._fields = cls.__match_args__ = tuple(cls.__annotations__)
            cls._field_defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
            for index, name in enumerate(cls._fields):
                setattr(cls, name, property(itemgetter(index)))

        def __new__(cls, *values, **named):
            if named or len(values) != len(cls._fields):
                given = {**cls._field_defaults, **dict(zip(cls._fields, values)), **named}
                if len(values) > len(cls._fields) or given.keys() != set(cls._fields):
                    raise TypeError(f"{cls.__name__} takes {', '.join(cls._fields)}")
                values = map(given.get, cls._fields)
            return tuple.__new__(cls, values)

        def _asdict(self):
            return dict(zip(self._fields, self))

        def _replace(self, **changes):
            return type(self)(*self, **changes)

        def __getnewargs__(self):
            return tuple(self)

        def __repr__(self):
            return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._asdict().items())})"
