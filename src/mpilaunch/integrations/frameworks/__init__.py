"""The registry of training frameworks."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.integrations.frameworks.base import Framework
from mpilaunch.integrations.frameworks.jax import Jax
from mpilaunch.integrations.frameworks.torch import Torch

ALL: tuple[Framework, ...] = (Torch(), Jax())
NAMES = tuple(framework.name for framework in ALL)
VARIABLES = tuple(name for framework in ALL for name in (*framework.rank_variables, *framework.meeting_variables))
PACKAGES = tuple(package for framework in ALL for package in framework.packages)


def can_meet(environ: Mapping[str, str]) -> bool:
    """Whether a rank has been told where a framework's other ranks will meet."""
    return any(framework.meeting_variables[0] in environ for framework in ALL)


def get(name: str) -> Framework:
    return next((framework for framework in ALL if framework.name == name), Framework())
