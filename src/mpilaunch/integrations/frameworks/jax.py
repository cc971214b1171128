"""JAX. It reads its rank from Slurm or Open MPI 4, and has no variable of its own for that."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.integrations.frameworks.base import Framework
from mpilaunch.model.rank import RankInfo


class Jax(Framework):
    name = "jax"
    packages = ("jax", "jaxlib")
    distributed_names = ("jax.distributed",)
    understood_launchers = ("orterun",)
    meeting_variables = ("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_PORT")
    local_device_variable = "JAX_LOCAL_DEVICE_IDS"  # it takes the local rank itself only under those two
    copied_variables: Mapping[str, str] = {local_device_variable: "local_rank"}
    one_device_variables: Mapping[str, str] = {local_device_variable: "0"}

    def variables(
        self, info: RankInfo, node: int | None, address: str, port: int, environ: Mapping[str, str]
    ) -> dict[str, object]:
        chosen = environ.get("JAX_COORDINATOR_PORT") or port
        return {"JAX_COORDINATOR_ADDRESS": f"{address}:{chosen}" if address and chosen else None}
