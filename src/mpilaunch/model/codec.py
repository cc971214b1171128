"""Records as JSON values and back, led by their annotations."""

from enum import Enum
from typing import Any, TypeVar, Union, get_args, get_origin

Record = TypeVar("Record")
_PLAIN = (str, int, float, bool, Any)


def encode(value: Any) -> Any:
    """A field that has its default is left out, so that adding one outdates no stored value."""
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "_fields"):
        defaults = value._field_defaults
        fields = value._asdict().items()
        return {name: encode(each) for name, each in fields if name not in defaults or each != defaults[name]}
    if isinstance(value, dict):
        return {key: encode(each) for key, each in value.items()}
    if isinstance(value, frozenset):
        return sorted(map(encode, value))
    if isinstance(value, (list, tuple)):
        return list(map(encode, value))
    return value


def decode(kind: type[Record], value: Any) -> Record:
    """Fields that this version does not know are ignored."""
    decoded: Record = _decode(kind, value)
    return decoded


def _decode(kind: Any, value: Any) -> Any:
    if value is None or kind in _PLAIN:
        return value
    container, inner = get_origin(kind), get_args(kind)
    if container is Union:  # only Optional is used
        return _decode(inner[0], value)
    if container is dict:
        return {key: _decode(inner[1], each) for key, each in value.items()}
    if container is tuple and inner[-1] is not ...:
        return tuple(_decode(part, each) for part, each in zip(inner, value))
    if container:
        return container(_decode(inner[0], each) for each in value)
    if hasattr(kind, "_fields"):
        known = kind.__annotations__
        return kind(**{name: _decode(known[name], each) for name, each in value.items() if name in known})
    return kind(value) if issubclass(kind, Enum) else value
