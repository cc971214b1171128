"""torch.distributed, with Lightning, DeepSpeed and Accelerate on top of it."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.integrations.frameworks.base import Framework
from mpilaunch.model.enums import Hint
from mpilaunch.model.rank import RankInfo

_BUILT_ON_IT = ("lightning", "pytorch_lightning", "lightning_fabric", "deepspeed", "accelerate")


class Torch(Framework):
    name = "torch"
    packages = ("torch", "torchvision", "torchaudio", "transformers", *_BUILT_ON_IT)
    distributed_names = (
        "torch.distributed",
        "torch.nn.parallel.DistributedDataParallel",
        "transformers.Trainer",
        "transformers.Seq2SeqTrainer",
        *_BUILT_ON_IT,
    )
    spawning_names = (
        "torch.multiprocessing.spawn",
        "torch.multiprocessing.start_processes",
        "accelerate.notebook_launcher",
    )
    launcher = "torchrun"
    rank_variables = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    copied_variables: Mapping[str, str] = {"RANK": "rank", "LOCAL_RANK": "local_rank"}
    meeting_variables = ("MASTER_ADDR", "MASTER_PORT")
    asks_for_local_device = True
    hint_words: Mapping[Hint, tuple[str, ...]] = {Hint.GPU_BY_LOCAL_RANK: ("lightning", "deepspeed")}

    def variables(
        self, info: RankInfo, node: int | None, address: str, port: int, environ: Mapping[str, str]
    ) -> dict[str, object]:
        values = (*info, _node_number(info) if node is None else node, address, port)
        return dict(zip(self.rank_variables + self.meeting_variables, values))


def _node_number(info: RankInfo) -> int | None:
    """Lightning works out its rank from this. It is known only where the ranks fill equal nodes in order."""
    rank, size, local_rank, local_size = info
    if not (size and local_size) or size % local_size or rank % local_size != local_rank:
        return None
    return rank // local_size
