"""The environment that mpilaunch was given, before the shell in its command (bin/mpilaunch) changed it."""

from __future__ import annotations

_SAVED = "_MPL_"
_ADDED_BY_BASH = ("_", "SHLVL", "PWD", "OLDPWD")
_HIDDEN_FROM_BASH = ("PWD", "OLDPWD", "LC_ALL")  # these are saved as empty if they were not set


def restore(environ: dict[str, str]) -> dict[str, str]:
    """Return it as it is, unless it has come through that shell."""
    if f"{_SAVED}PWD" not in environ:
        return environ
    saved = {name.removeprefix(_SAVED): value for name, value in environ.items() if name.startswith(_SAVED)}
    kept = {
        name: value for name, value in environ.items() if not name.startswith(_SAVED) and name not in _ADDED_BY_BASH
    }
    return kept | {name: value for name, value in saved.items() if value or name not in _HIDDEN_FROM_BASH}
