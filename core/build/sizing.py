"""Settles the sizes that a config leaves at `auto`. They change speed and memory, and no result.

On a GPU each is the largest that the planner's memory model lets fit: on the device and, with offloading, on the host.
Every rank works that out for its own pipeline stage and its own free memory, and all take the smallest. On
the CPU small micro-batches are the fastest, so only samples with a long prefix in common get as much as fits.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.config.settings import AUTO
from stillhouse.core.data.order import SampleOrder
from stillhouse.core.data.packing import count_distinct
from stillhouse.core.evaluation.evaluator import samples_to_answer
from stillhouse.core.inference.decoder import DecoderLimits
from stillhouse.core.inference.kv_cache import CacheCosts, CacheShape
from stillhouse.core.model.attention.rope import check_sampled_length
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.planning.estimator import Estimator
from stillhouse.core.planning.layout import (
    BUSY_TOKENS,
    CPU_MICRO_BATCH_TOKENS,
    FILLED_SHARE,
    GPU_MAX_ROWS,
    PINNED_SHARE,
    PIPELINE_MIN_TOKENS,
    PIPELINE_ROUNDS,
    USABLE,
    Layout,
)
from stillhouse.core.planning.workload import PlannedTeacher, Workload
from stillhouse.core.rollout.actors.local_actors import device_sharers
from stillhouse.core.utils.device import free_gpu_memory
from stillhouse.core.utils.host_memory import host_memory_share
from stillhouse.core.utils.logging import format_bytes, log
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh

TOKEN_STEP = 256
EVALUATION_MAX_ROWS = 256  # beside rollouts, so that a rare evaluation does not enlarge every step's cache
CPU_MAX_ROWS = 256
CPU_CACHE_GIB = 4.0
CPU_TREE_TOKENS = (2048, 4096, 8192)  # far apart, so that a change in the free memory seldom changes the choice
CPU_TREE_SHARE = 0.5  # of the spare memory. Other programs run beside a job on the CPU


@dataclass(frozen=True)
class SamplerCapacity:
    """The most that one call asks of the sampler."""

    samples: int  # over all ranks
    length: int  # of a prompt with its answer
    new_tokens: int
    is_frequent: bool  # rollouts and `generate` are; evaluation is not

    def covers(self, samples: int, length: int) -> bool:
        return samples <= self.samples and length <= self.length


@dataclass(frozen=True)
class Sizes:
    """The sizes that were chosen. Every rank has the same."""

    micro_batch_tokens: int
    teacher_micro_batch_tokens: int
    decoder: DecoderLimits | None  # None for a job that never samples
    tree_tokens: int = 0  # see `Budget.tree_tokens`
    teacher_tree_tokens: int = 0


def capacity_for(inputs: Inputs, split: str, samples: int, new_tokens: int, is_frequent: bool) -> SamplerCapacity:
    length = inputs.sampled_length(split)
    check_sampled_length(inputs.student.spec, length)  # now, and not at the first evaluation
    return SamplerCapacity(samples, length, new_tokens, is_frequent)


def sampler_capacity(inputs: Inputs, mesh: Mesh, rolls_out: bool) -> SamplerCapacity | None:
    """Returns what evaluation and, if this process makes them, its rollouts ask of the sampler."""
    config = inputs.config
    rollout = config.rollout
    capacities = []
    if rolls_out:
        capacities.append(
            capacity_for(inputs, "train", config.train.batch_size, rollout.max_new_tokens, is_frequent=True)
        )
    for split in inputs.generated_splits:
        by_source = samples_to_answer(inputs.datasets[split], config.eval, inputs.scoring, config.model.max_seq_len)
        samples = sum(map(len, by_source))
        if rolls_out and rollout.max_batch == AUTO:
            samples = min(samples, EVALUATION_MAX_ROWS * mesh.dp_cp.size)
        new_tokens = config.eval.max_new_tokens or rollout.max_new_tokens
        capacities.append(capacity_for(inputs, split, samples, new_tokens, is_frequent=False))
    if not capacities:
        return None
    return SamplerCapacity(
        samples=max(capacity.samples for capacity in capacities),
        length=max(capacity.length for capacity in capacities),
        new_tokens=min(capacity.new_tokens for capacity in capacities),
        is_frequent=rolls_out,
    )


def _given_or(setting: int | str, default: int) -> int:
    return default if isinstance(setting, str) else setting


def _decoder_limits(
    inputs: Inputs, mesh: Mesh, capacity: SamplerCapacity, max_rows: int, cache_bytes: float
) -> DecoderLimits:
    """Returns the sampler's limits. `max_rows` and `cache_bytes` count only where the config says `auto`."""
    rollout = inputs.config.rollout
    return DecoderLimits(
        rows=max(1, min(math.ceil(capacity.samples / mesh.dp_cp.size), _given_or(rollout.max_batch, max_rows))),
        length=capacity.length,
        new_tokens=capacity.new_tokens,
        cache_bytes=cache_bytes if rollout.cache_gib == AUTO else rollout.cache_gib * 2**30,
        prefill_tokens=min(_given_or(inputs.config.train.micro_batch_tokens, BUSY_TOKENS), BUSY_TOKENS),
        keeps_cache=capacity.is_frequent,
        shares_prefixes=inputs.config.data.share_prefixes,
    )


def _cpu_sizes(inputs: Inputs, mesh: Mesh, trainable: Collection[str], capacity: SamplerCapacity | None) -> Sizes:
    config = inputs.config
    settings = (config.train.micro_batch_tokens, config.teacher.parallel.micro_batch_tokens)
    tokens, teacher_tokens = (_given_or(setting, CPU_MICRO_BATCH_TOKENS) for setting in settings)
    limits = None
    if capacity is not None:
        limits = _decoder_limits(inputs, mesh, capacity, CPU_MAX_ROWS, CPU_CACHE_GIB * 2**30)
        limits = replace(limits, prefill_tokens=tokens)
    sizes = Sizes(tokens, teacher_tokens, limits)
    has_auto = settings[0] == AUTO or (settings[1] == AUTO and bool(inputs.teachers))
    if not (has_auto and config.data.packing and config.data.share_prefixes):
        return sizes
    free = host_memory_share(mesh.host, other_processes=config.rollout.actors)
    tree_tokens, teacher_tree_tokens = _Sizer(inputs, mesh, trainable, capacity, int(free)).cpu_trees()
    return replace(sizes, tree_tokens=tree_tokens, teacher_tree_tokens=teacher_tree_tokens)


def _distinct_tokens_per_sample(inputs: Inputs) -> float:
    """Returns what a sample adds to a step, by the first step's rows. An answer is taken to reach half its limit."""
    config = inputs.config
    dataset = inputs.datasets["train"]
    order = SampleOrder.for_run(config, dataset)
    _, distinct = count_distinct(dataset, order.samples(1), of_prompts=inputs.kind.has_rollouts)
    if not inputs.kind.has_rollouts:
        return distinct / (len(order.positions(1)) * inputs.kind.samples_per_row)
    return distinct / config.train.batch_size + config.rollout.max_new_tokens / 2


class _Sizer:
    """Fits the sizes to a device's free memory. All ranks must call each method together, to agree on each answer."""

    def __init__(
        self, inputs: Inputs, mesh: Mesh, trainable: Collection[str], capacity: SamplerCapacity | None, free: int
    ) -> None:
        config = inputs.config
        self.inputs = inputs
        self.config = config
        self.mesh = mesh
        lengths = [dataset.lengths for dataset in inputs.datasets.values()]
        self.longest = max([capacity.length if capacity else 1, *(int(of_split.max()) for of_split in lengths)])
        if inputs.kind.command == "engine":  # a script's samples are not known yet
            self.longest = config.model.max_seq_len
        if inputs.kind.has_rollouts and "train" in inputs.datasets:  # a learner trains on what others sample
            self.longest = max(self.longest, inputs.sampled_length("train"))
        is_fixed = bool(lengths) and not inputs.kind.has_rollouts
        self.usual_length = float(lengths[0].mean()) if is_fixed else self.longest / 2  # answers are not known yet
        if mesh.pp.size > 1 and config.data.share_prefixes and "train" in inputs.datasets:
            self.usual_length = min(self.usual_length, _distinct_tokens_per_sample(inputs))
        self.job = Workload(
            config,
            inputs.student.spec,
            [PlannedTeacher(one.name, one.settings, one.running_spec, one.shares_student) for one in inputs.teachers],
            length=self.longest,
            row_targets=max((dataset.most_row_targets for dataset in inputs.datasets.values()), default=0),
            trainable=trainable,
            has_images=any(dataset.has_images for dataset in inputs.datasets.values()),
            term_inputs=[term.inputs for term in (inputs.losses.training if trainable else inputs.losses.evaluation)],
        )
        self.estimator = Estimator(self.job)
        self.layout = Layout.of(config, mesh.world.size)
        resident = sum(self.estimator.resident_bytes(self.layout, mesh.pp.index).values())
        if mesh.is_last_stage:
            resident += sum(teacher.unplanned_elements() for teacher in inputs.teachers) * inputs.dtype.itemsize
        self.spare = (USABLE * free - resident) * FILLED_SHARE / device_sharers(config, mesh.device)
        self.host_share = host_memory_share(mesh.host, other_processes=config.rollout.actors)

    def _smallest(self, value: float) -> float:
        return min(gather_objects(value, self.mesh.host))

    def _student_bytes(self, tokens: int) -> float:
        return sum(self.estimator.student.peak(replace(self.layout, micro_batch_tokens=tokens), self.mesh.pp.index))

    def _pinned_bytes(self, tokens: int) -> float:
        return self.estimator.student.pinned_bytes(replace(self.layout, micro_batch_tokens=tokens), self.mesh.pp.index)

    def _teacher_bytes(self, tokens: int) -> float:
        return self.estimator.teacher_peak(replace(self.layout, teacher_micro_batch_tokens=tokens), self.mesh.pp.index)

    def _useful_tokens(self, dp: int) -> int:
        """Returns a replica's whole share of a step or, in a pipeline, a part that leaves enough micro-batches."""
        pp = self.mesh.pp.size
        samples = self.job.local_samples(dp)
        whole = samples * self.longest
        if pp == 1:
            return whole
        return min(whole, max(PIPELINE_MIN_TOKENS, int(samples * self.usual_length / (PIPELINE_ROUNDS * pp))))

    def _largest(self, setting: int | str, dp: int, bytes_for: Callable[[int], float], room: float) -> int:
        if not isinstance(setting, str):
            return setting
        candidates = range(TOKEN_STEP, self._useful_tokens(dp) + TOKEN_STEP, TOKEN_STEP)
        fitting = bisect_right(candidates, room, key=bytes_for)
        # If not even the longest sample fits, a smaller pack would save nothing: that sample goes alone anyway.
        return int(self._smallest(candidates[fitting - 1] if fitting else min(self.longest, candidates[-1])))

    def micro_batches(self, room: float) -> tuple[int, int]:
        """Returns the student's tokens and the teacher's. Their passes take turns, so each may use all of `room`."""
        config = self.config
        setting = config.train.micro_batch_tokens
        dp = self.mesh.dp.size
        teacher_dp = min((self.job.teacher_dims(teacher, self.layout).dp for teacher in self.job.teachers), default=dp)
        for_device = self._largest(setting, dp, self._student_bytes, room)
        for_host = self._largest(setting, dp, self._pinned_bytes, PINNED_SHARE * self.host_share)
        teacher = self._largest(config.teacher.parallel.micro_batch_tokens, teacher_dp, self._teacher_bytes, room)
        return min(for_device, for_host), teacher

    def cpu_trees(self) -> tuple[int, int]:
        """Returns the most tokens in a tree of the student, and in one of the teacher, or 0 if a size is set."""
        config = self.config
        # The planner counts a whole longest sample or more, so its bytes are scaled to the sizes in question.
        planned = self.job.micro_batches(self.mesh.dp.size, AUTO).tokens

        def largest(setting: int | str, bytes_for: Callable[[int], float]) -> int:
            per_token = bytes_for(planned) / planned
            fitting = [tokens for tokens in CPU_TREE_TOKENS if tokens * per_token <= CPU_TREE_SHARE * self.spare]
            return int(self._smallest(max(fitting, default=0))) if setting == AUTO else 0

        student = largest(config.train.micro_batch_tokens, self._student_bytes)
        return student, largest(config.teacher.parallel.micro_batch_tokens, self._teacher_bytes)

    def warn_if_host_is_short(self, tokens: int) -> None:
        """Warns if offloading may pin more than the host has, since the kernel would kill the run with no word."""
        by_rank = gather_objects((self._pinned_bytes(tokens), self.host_share), self.mesh.host)
        pinned, share = max(by_rank, key=lambda sizes: sizes[0] - sizes[1])
        if pinned > share:
            log.warning(
                "Offloading may pin %s on a rank, whose share of the host's free memory is %s, so the run may be "
                "killed. Lower train.micro_batch_tokens or model.max_seq_len, or set model.recompute=[layer]",
                format_bytes(pinned),
                format_bytes(share),
            )

    def decoder(self, capacity: SamplerCapacity, costs: CacheCosts) -> DecoderLimits:
        """Returns the sampler's limits. Its cache stays between steps if a large enough micro-batch fits beside it."""
        one_row = costs.total(CacheShape(1, capacity.length, capacity.length))
        budget = max(one_row, self._smallest(self.spare))
        limits = _decoder_limits(self.inputs, self.mesh, capacity, GPU_MAX_ROWS, budget)
        shape = costs.fit(limits.rows, limits.length, limits.new_tokens, limits.cache_bytes)
        cache_bytes = costs.total(shape)

        config = self.config
        tokens, teacher_tokens = self.micro_batches(self.spare)
        tokens = _given_or(config.train.micro_batch_tokens, min(tokens, BUSY_TOKENS))
        teacher_tokens = _given_or(config.teacher.parallel.micro_batch_tokens, min(teacher_tokens, BUSY_TOKENS))
        fits = cache_bytes + max(self._student_bytes(tokens), self._teacher_bytes(teacher_tokens)) <= self.spare
        # `generate` runs nothing between its calls, whatever the model of a training step says.
        is_alone = not self.job.trainable and self.job.teacher is None
        keeps_cache = capacity.is_frequent and bool(self._smallest(fits or is_alone))
        return replace(
            limits, rows=shape.rows, cache_bytes=min(limits.cache_bytes, cache_bytes), keeps_cache=keeps_cache
        )


def choose_sizes(
    inputs: Inputs,
    mesh: Mesh,
    trainable: Collection[str] = (),
    model: Transformer | None = None,
    capacity: SamplerCapacity | None = None,
    free_at_start: int | None = None,
) -> Sizes:
    """Returns the sizes. `model` and `capacity` are for a job that samples.

    Once weights are loaded, it needs `free_at_start`: the device's free bytes before that.
    """
    free = free_at_start or free_gpu_memory(mesh.device)
    if free is None:
        return _cpu_sizes(inputs, mesh, trainable, capacity)
    sizer = _Sizer(inputs, mesh, trainable, capacity, free)
    limits = sizer.decoder(capacity, CacheCosts.of(model)) if capacity and model else None
    kept_cache = limits.cache_bytes if limits and limits.keeps_cache else 0
    tokens, teacher_tokens = sizer.micro_batches(sizer.spare - kept_cache)
    sizer.warn_if_host_is_short(tokens)
    return Sizes(tokens, teacher_tokens, limits)


def show_decoder_limits(limits: DecoderLimits) -> None:
    fate = "kept" if limits.keeps_cache else "freed"
    cache = format_bytes(limits.cache_bytes)
    log.info("sampler: up to %d rows on a rank; a KV cache of at most %s, %s between calls", limits.rows, cache, fate)


def show_sizes(sizes: Sizes, inputs: Inputs) -> None:
    if inputs.config.data.packing:
        tokens = sizes.teacher_micro_batch_tokens
        has_own = any(teacher.has_own_layers for teacher in inputs.teachers)
        teacher = f", and the teacher's up to {tokens:,}" if has_own else ""
        trees = f"; up to {sizes.tree_tokens:,} for samples with a long prefix in common" if sizes.tree_tokens else ""
        log.info("micro-batches: up to %s tokens%s%s", f"{sizes.micro_batch_tokens:,}", teacher, trees)
    if sizes.decoder is not None:
        show_decoder_limits(sizes.decoder)
