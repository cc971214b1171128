"""The registry of training frameworks."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.integrations.frameworks.base import Framework
from mpilaunch.integrations.frameworks.jax import Jax
from mpilaunch.integrations.frameworks.torch import Torch
from mpilaunch.model.watch import Frame

ALL: tuple[Framework, ...] = (Torch(), Jax())
NAMES = tuple(framework.name for framework in ALL)
VARIABLES = tuple(name for framework in ALL for name in (*framework.rank_variables, *framework.meeting_variables))
LOCAL_SIZE = "LOCAL_WORLD_SIZE"  # tells how many ranks a node has, under a launcher that does not
PACKAGES = tuple(package for framework in ALL for package in framework.packages)


def can_meet(environ: Mapping[str, str]) -> bool:
    """Whether a rank has been told where a framework's other ranks will meet."""
    return any(framework.meeting_variables[0] in environ for framework in ALL)


def is_training(frame: Frame) -> bool:
    places = (place for framework in ALL for place in framework.training_frames)
    return any(frame.function == function and frame.file.endswith(path) for path, function in places)


def get(name: str) -> Framework:
    return next((framework for framework in ALL if framework.name == name), Framework())
