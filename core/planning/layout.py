"""A layout: how a job is spread over the GPUs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stillhouse.core.config.schema import Config

USABLE = 0.9  # of a GPU's memory; the rest is left to the CUDA context, NCCL and the allocator's gaps
# Of a rank's share of the host's free memory, what automatic micro-batches may pin. The rest is for the copy that a
# checkpoint is written from, and for the files that are read.
PINNED_SHARE = 0.5
# Of the memory that weights and optimizer leave. The rest covers the model's error and the gaps that packs of many
# lengths leave in the allocator.
FILLED_SHARE = 0.8
BUSY_TOKENS = 8192  # a pass this large keeps a GPU busy: no prefill is larger, and the KV cache makes room for no more
PIPELINE_ROUNDS = 4  # micro-batches for each stage; with fewer, the pipeline is idle for over a fifth of the step
PIPELINE_MIN_TOKENS = 2048
GPU_MAX_ROWS = 1024  # far past the point where a decode step is bound by arithmetic
CPU_MICRO_BATCH_TOKENS = 1024  # what `auto` means there; docs/benchmarks.md has the measurement


class ParallelDims(NamedTuple):
    """How one model is spread over `gpus` ranks, ordered (pp, dp, cp, tp). The other fields are keys of `parallel`."""

    gpus: int
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1
    zero: int = 1
    virtual_stages: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None

    @property
    def dp_cp(self) -> int:
        return self.gpus // (self.tp * self.pp)

    @property
    def dp(self) -> int:
        return self.dp_cp // self.cp

    @property
    def shards_weights(self) -> bool:
        return self.zero == 3 and self.dp_cp > 1

    def beside(self, student: "ParallelDims") -> "ParallelDims":
        """Returns a teacher's dims with as much of the student's cp as its tp allows, as `Mesh.regrouped` does."""
        return self._replace(cp=math.gcd(student.cp, self.dp_cp))


@dataclass(frozen=True)
class Layout:
    """The parallel degrees, memory savings and micro-batch sizes of a job."""

    student: ParallelDims
    teacher: ParallelDims | None = None  # those of `Workload.teacher`. None: as its settings say, like any other
    recompute: tuple[str, ...] = ()
    offload: bool = False
    # None: the config's. Where that says auto, on a GPU, the least that a run could choose: one sample.
    micro_batch_tokens: int | None = None
    teacher_micro_batch_tokens: int | None = None

    @staticmethod
    def of(config: Config, gpus: int) -> "Layout":
        """Returns the layout that `config` sets."""
        degrees = {key: getattr(config.parallel, key) for key in ParallelDims._fields if key != "gpus"}
        model = config.model
        return Layout(ParallelDims(gpus, **degrees), None, tuple(model.recompute), model.activation_offloading)
