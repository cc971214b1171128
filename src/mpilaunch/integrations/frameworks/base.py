"""The interface of a training framework, whose ranks find each other without MPI."""

from __future__ import annotations

from collections.abc import Mapping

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
    one_device_variables: Mapping[str, str] = {}  # they tell it that a rank sees only its own GPU
    hint_words: Mapping[Hint, tuple[str, ...]] = {}

    def variables(
        self, info: RankInfo, node: int | None, address: str, port: int, environ: Mapping[str, str]
    ) -> dict[str, object]:
        """What one rank needs, on the node with that number. A value that is not known is None or empty."""
        raise NotImplementedError
