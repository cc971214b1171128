"""A resolved profile: every key's value, and where it came from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from mpilaunch.model.finding import finding
from mpilaunch.profile import schema


class Setting(NamedTuple):
    value: Any
    origin: str


class Profile:
    def __init__(self, name: str, settings: dict[str, Setting], faults: tuple[str, ...] = ()) -> None:
        """The faults are those of files that were passed over in choosing this one."""
        defaults = {k: Setting(key.default, "default") for k, key in schema.KEYS.items() if not key.names}
        self.name = name
        self.settings = defaults | settings
        message = f"a faulty profile was passed over, and '{name}' is used"
        self.findings = [finding("profile-skipped", "warning", message, *faults)] if faults else []

    def __getitem__(self, key: str) -> Any:
        return self.settings[key].value

    def origin(self, key: str) -> str:
        return f"{key}, {self.settings[key].origin}"

    def table(self, key: str) -> dict[str, Any]:
        start = key + "."
        return {k[len(start) :]: each.value for k, each in self.settings.items() if k.startswith(start)}

    def changed(self, values: Mapping[str, object], origin: str) -> Profile:
        other = Profile(self.name, self.settings | {key: Setting(value, origin) for key, value in values.items()})
        other.findings = self.findings
        return other
