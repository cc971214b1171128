"""The interface of a training framework, whose ranks find each other without MPI."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from mpilaunch.model.enums import Hint
from mpilaunch.model.rank import RankInfo


class Framework:
    name = ""  # in `frameworks.env`
    packages: tuple[str, ...] = ()  # its own, and those that are built on it
    distributed_names: tuple[str, ...] = ()  # a program that imports or uses one of these runs as several ranks
    spawning_names: tuple[str, ...] = ()  # and one that uses one of these starts them itself
    launcher = ""  # its own, for one node, by its name in integrations.launchers
    understood_launchers: tuple[str, ...] = ()  # it reads its rank from these by itself
    rank_variables: tuple[str, ...] = ()  # the rank's own comes first
    copied_variables: Mapping[str, str] = {}  # those that differ on a node, each with its field of RankInfo
    meeting_variables: tuple[str, ...] = ()  # they say where rank 0 listens
    asks_for_local_device = False  # its programs use the GPU whose index is their local rank
    local_device_variable = ""  # without it, each of a node's ranks may take all of its GPUs
    one_device_variables: Mapping[str, str] = {}  # they tell it that a rank sees only its own GPU
    cpu_variables: Mapping[str, str] = {}  # without these, its ranks may not join on a node that has no accelerator
    training_frames: tuple[tuple[str, str], ...] = ()  # the end of a file's path, and a function there that trains
    hint_words: Mapping[Hint, tuple[str, ...]] = {}

    def variables(
        self, info: RankInfo, node: int | None, address: str, port: int, environ: Mapping[str, str]
    ) -> dict[str, object]:
        """What one rank needs, on the node with that number. A value that is not known is None or empty."""
        raise NotImplementedError

    def how_to_join(self, hints: Collection[Hint], environ: Mapping[str, str], *, has_accelerator: bool) -> str:
        """The fix for ranks with these variables that each work alone. Empty if none is known."""
        return ""
