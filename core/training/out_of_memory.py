"""Handles a run that does not fit in memory: it lowers the micro-batches where it may, and else gives advice."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch

from stillhouse.core.config.schema import Config
from stillhouse.core.config.settings import AUTO
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.utils.device import release_memory
from stillhouse.core.utils.errors import first_line
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import Mesh

T = TypeVar("T")


@dataclass(frozen=True)
class MemoryRetry:
    """Lowers the sizes that the run chose for itself."""

    mesh: Mesh
    batchers: dict[str, MicroBatcher]  # by their config keys, for those that are `auto`
    decoder: Decoder | None
    shortest_sample: int  # below this, every sample goes alone already

    def run(self, work: Callable[[], T]) -> T:
        """Runs a step or an evaluation, and again with halved micro-batches if memory runs out.

        Neither changes anything before its last allocation, so the result is the same. With several ranks nothing
        can be tried again: the others are already waiting in a collective.
        """
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                changes = self._shrink() if self.mesh.world.size == 1 else []
                if not changes:
                    raise
            # Outside the handler, whose traceback holds the activations.
            release_memory(self.mesh.device)
            log.warning("Out of memory. Trying again with %s; the result does not depend on it", " and ".join(changes))

    def _shrink(self) -> list[str]:
        """Lowers the sizes, and returns a description of each change."""
        changes = []
        for key, batcher in self.batchers.items():
            if batcher.budget > self.shortest_sample:
                batcher.resize(batcher.budget // 2)
                changes.append(f"{key}={batcher.budget}")
        if self.decoder is not None and self.decoder.keeps_cache:
            self.decoder.keeps_cache = False
            self.decoder.release()
            changes.append("the KV cache freed between calls")
        return changes


def out_of_memory_advice(config: Config, mesh: Mesh, error: Exception, teacher_fixes: Iterable[str]) -> str:
    """Returns a message with the settings that would save memory and are not in use yet, the cheapest first."""
    model = config.model
    tokens = config.train.micro_batch_tokens
    smaller = (
        "a lower train.micro_batch_tokens than the one logged"
        if tokens == AUTO
        else f"train.micro_batch_tokens={tokens // 2}"
    )
    was_halved = tokens == AUTO and mesh.world.size == 1
    lora = model.lora.rank or model.lora.path
    remedies = {
        f"{smaller} (a longer sample still goes alone)": config.data.packing and not was_halved,
        "model.recompute=[norm,mlp_act]": not model.recompute,
        "model.recompute=[layer]": "layer" not in model.recompute,
        "model.activation_offloading=true": not model.activation_offloading,
        "a lower rollout.cache_gib": config.rollout.is_colocated,
        "parallel.zero=3": mesh.dp_cp.size > 1 and config.parallel.zero < 3,
        **dict.fromkeys(teacher_fixes, True),
        "a higher parallel.tp or parallel.pp": mesh.dp.size > 1,
        "a higher parallel.cp, for long samples": mesh.dp.size > 1,
        "model.lora.rank=16": not lora,
        "model.quantize=nf4": lora and not model.quantize,
    }
    return (
        f"Out of memory on {mesh.describe_rank()}: {first_line(error).partition(' GPU ')[0]} "
        f"These would help: {'; '.join(remedy for remedy, applies in remedies.items() if applies)}. "
        "`stillhouse plan` lists the layouts that fit"
    )
