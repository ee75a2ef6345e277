"""A layout: how a job is spread over the GPUs."""

import math
from dataclasses import dataclass

from stillhouse.core.config.schema import Config
from stillhouse.core.model.spec import ModelSpec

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


@dataclass(frozen=True)
class Layout:
    """The parallel degrees and memory savings of a job. The teacher has the student's pp, and dp takes the rest."""

    tp: int = 1
    pp: int = 1
    ep: int = 1
    virtual_stages: int = 1
    recompute: tuple[str, ...] = ()
    offload: bool = False
    teacher_tp: int = 1
    teacher_ep: int = 1
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    # None: the config's. Where that says auto, on a GPU, the least that a run could choose: one sample.
    micro_batch_tokens: int | None = None
    teacher_micro_batch_tokens: int | None = None
    cp: int = 1
    zero: int = 1
    teacher_zero: int = 1

    @staticmethod
    def of(config: Config, student: ModelSpec, teacher: ModelSpec | None) -> "Layout":
        """Returns the layout that `config` sets."""
        parallel = config.parallel
        given = config.teacher.parallel
        return Layout(
            tp=parallel.tp,
            pp=parallel.pp,
            ep=parallel.ep if student.experts else 1,
            virtual_stages=parallel.virtual_stages,
            recompute=tuple(config.model.recompute),
            offload=config.model.activation_offloading,
            teacher_tp=given.tp or parallel.tp,
            teacher_ep=given.ep or (parallel.ep if teacher and teacher.experts else 1),
            first_stage_layers=parallel.first_stage_layers,
            last_stage_layers=parallel.last_stage_layers,
            cp=parallel.cp,
            zero=parallel.zero,
            teacher_zero=given.zero,
        )

    def dp(self, gpus: int) -> int:
        return gpus // (self.tp * self.cp * self.pp)

    def teacher_cp(self, gpus: int) -> int:
        """Returns as much of the student's cp as the teacher's tp leaves room for, as `Mesh.regrouped` does."""
        return math.gcd(self.cp, gpus // (self.teacher_tp * self.pp))

    def teacher_dp(self, gpus: int) -> int:
        return gpus // (self.teacher_tp * self.teacher_cp(gpus) * self.pp)
