"""Records as JSON values and back, led by their annotations."""

from collections.abc import Callable
from enum import Enum
from functools import cache
from typing import Any, TypeVar, Union, get_args, get_origin

Record = TypeVar("Record")


def encode(value: Any) -> Any:
    """A field that has its default is left out, so that adding one outdates no stored value."""
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "_fields"):
        defaults = value._field_defaults
        fields = value._asdict().items()
        return {name: encode(item) for name, item in fields if name not in defaults or item != defaults[name]}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, frozenset):
        return sorted(map(encode, value))
    if isinstance(value, (list, tuple)):
        return list(map(encode, value))
    return value


def decode(kind: type[Record], value: Any) -> Record:
    """Fields that this version does not know are ignored."""
    decoded: Record = _decode(kind, value)
    return decoded


def fits(kind: Any, value: Any) -> bool:
    """Return whether a decoded value has that type throughout. It need not, if someone has edited its file."""
    container, inner = get_origin(kind), get_args(kind)
    if container is Union:
        return value is None or fits(inner[0], value)
    if container is dict:
        return isinstance(value, dict) and all(fits(inner[1], item) for item in value.values())
    if container is tuple and inner[-1] is ...:
        return isinstance(value, tuple) and all(fits(inner[0], item) for item in value)
    if hasattr(kind, "_fields"):
        return isinstance(value, kind) and all(map(fits, kind.__annotations__.values(), value))
    return kind is Any or isinstance(value, (int, float) if kind is float else container or kind)


def _decode(kind: Any, value: Any) -> Any:
    return value if value is None else _decoder(kind)(value)


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    """Reading an annotation takes longer than decoding, and the answers of a large job have 100,000 records."""
    container, inner = get_origin(kind), get_args(kind)
    if container is Union:  # only Optional is used
        return _decoder(inner[0])
    if container is dict:
        return lambda value: {key: _decode(inner[1], element) for key, element in value.items()}
    if container is tuple and inner[-1] is not ...:
        return lambda value: tuple(map(_decode, inner, value))
    if container:
        return lambda value: container(_decode(inner[0], item) for item in value)
    if hasattr(kind, "_fields"):
        return _record_decoder(kind)
    is_enum = kind is not Any and issubclass(kind, Enum)
    return kind if is_enum else _unchanged


def _record_decoder(kind: Any) -> Callable[[Any], Any]:
    decoders = {name: _decoder(annotation) for name, annotation in kind.__annotations__.items()}

    def decode_record(value: dict[str, Any]) -> Any:
        known = decoders.keys() & value.keys()
        return kind(**{name: None if value[name] is None else decoders[name](value[name]) for name in known})

    return decode_record


def _unchanged(value: Any) -> Any:
    return value
