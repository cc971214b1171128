"""torch.distributed, with Lightning, DeepSpeed and Accelerate on top of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from mpilaunch.integrations.frameworks.base import Framework
from mpilaunch.model.enums import Hint
from mpilaunch.model.rank import RankInfo

_BUILT_ON_IT = ("lightning", "pytorch_lightning", "lightning_fabric", "deepspeed", "accelerate")
# Accelerate, and with it the Hugging Face Trainer, joins on CPUs only if it is told to use them.
_USE_CPU = "ACCELERATE_USE_CPU"
_ACCELERATE_WORDS = ("Accelerator(", "PartialState(", "TrainingArguments", "from trl ")
_LIGHTNING_WORDS = (
    *("Fabric(", "LightningCLI(", "L.Trainer(", "pl.Trainer(", "lightning.Trainer("),
    *("lightning import Trainer", "lightning.pytorch import Trainer"),
)
_OWN_WORDS = ("init_process_group", "init_device_mesh", "deepspeed.init")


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
    cpu_variables: Mapping[str, str] = {_USE_CPU: "true"}
    training_frames = (
        ("torch/autograd/__init__.py", "backward"),
        ("torch/optim/optimizer.py", "wrapper"),
        ("transformers/trainer.py", "_inner_training_loop"),
        ("loops/fit_loop.py", "advance"),
    )
    hint_words: Mapping[Hint, tuple[str, ...]] = {
        Hint.GPU_BY_LOCAL_RANK: ("lightning", "deepspeed"),
        Hint.JOINS_RANKS: (*_OWN_WORDS, *_ACCELERATE_WORDS, *_LIGHTNING_WORDS),
        Hint.STARTS_RANKS: (
            ".spawn(",
            "import spawn",
            "start_processes(",
            "notebook_launcher(",
            "mp.Process(",
            "ray.train",
            "LightningEnvironment(",  # with it, Lightning takes no notice of Slurm
        ),
        Hint.ACCELERATE: _ACCELERATE_WORDS,
    }

    def variables(
        self, info: RankInfo, node: int | None, address: str, port: int, environ: Mapping[str, str]
    ) -> dict[str, object]:
        values = (*info, _node_number(info) if node is None else node, address, port)
        return dict(zip(self.rank_variables + self.meeting_variables, values))

    def how_to_join(self, hints: Collection[Hint], environ: Mapping[str, str], *, has_accelerator: bool) -> str:
        if "LOCAL_RANK" not in environ:
            return "give the ranks PyTorch's variables, with --set frameworks.env=torch"
        if Hint.ACCELERATE in hints and environ.get(_USE_CPU, "").lower() not in ("true", "1"):
            return f"{'if it is to run on CPUs, ' if has_accelerator else ''}export {_USE_CPU}=true"
        if Hint.ACCELERATE in hints:
            return "pass cpu=True to PartialState(), which does not read ACCELERATE_USE_CPU"
        if Hint.LIGHTNING in hints:
            return f'give Lightning strategy="ddp" and devices={environ.get("LOCAL_WORLD_SIZE", "N")}'
        return "see which option or condition keeps the program from its call of init_process_group"


def _node_number(info: RankInfo) -> int | None:
    """Lightning works out its rank from this. It is known only where the ranks fill equal nodes in order."""
    rank, size, local_rank, local_size = info
    if not (size and local_size) or size % local_size or rank % local_size != local_rank:
        return None
    return rank // local_size
