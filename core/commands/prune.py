"""`stillhouse prune`: ranks a model's parts on the user's data, cuts it, measures the result and writes it.

The ranks hold their shards of one model at a time: the original, and then each shape that is tried.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from stillhouse.core.build.fingerprints import check_ranks_share
from stillhouse.core.build.inputs import Inputs, read_inputs
from stillhouse.core.build.mesh import meet_ranks
from stillhouse.core.build.models import build_batcher, build_model, join_mesh
from stillhouse.core.build.sizing import choose_sizes
from stillhouse.core.checkpoint.hf.card import front_matter, origin_of, public_name
from stillhouse.core.checkpoint.hf.convert import export_model
from stillhouse.core.checkpoint.hf.merging import merged_for_export
from stillhouse.core.checkpoint.hf.pretrained import Pretrained, load_weights
from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import changed_keys
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.layout import layout_error
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.monitoring.console import ProgressDisplay
from stillhouse.core.planning.weights import count_parameters
from stillhouse.core.pruning.calibration import (
    DEFAULT_HELD_OUT,
    DEFAULT_SAMPLES,
    CalibrationSamples,
    OriginalPredictions,
    choose_samples,
)
from stillhouse.core.pruning.configs import ConfigCutter, ModelSizes, PrunedShape, as_flags, sizes_of
from stillhouse.core.pruning.importance import Importance, measure_importance
from stillhouse.core.pruning.record import RECORD_FILE, PruningRecord
from stillhouse.core.pruning.search import ShapeSearch, rounded_down, shape_for
from stillhouse.core.pruning.weights import WeightCutter, carried_tensors
from stillhouse.core.utils.device import release_memory
from stillhouse.core.utils.errors import UserError, on_main_rank
from stillhouse.core.utils.files import check_writable
from stillhouse.core.utils.logging import log, only_warnings
from stillhouse.kernels.int4.grid_torch import BLOCK
from stillhouse.parallel.groups import split_evenly
from stillhouse.parallel.mesh import Mesh, launched_world_size

# The config keys that pruning reads. One that ends in a dot stands for its section.
READ_KEYS = (
    "run.device", "run.precision", "model.path", "model.revision", "model.lora.path", "model.max_seq_len",
    "model.family", "model.attention", "model.trust_remote_code", "train.micro_batch_tokens", "data.", "parallel.",
)  # fmt: skip
UNREAD_KEYS = ("data.test", "parallel.cp")  # within those sections
ROUND_SAMPLES = 32  # for each data-parallel rank, between two updates of the progress bar


@dataclass(frozen=True)
class PruneRequest:
    """What the flags of `stillhouse prune` ask for."""

    sizes: ModelSizes = field(default_factory=dict)
    parameters: int | None = None  # the most; the dimensions that `sizes` lacks are then chosen
    multiple_of: int | None = None  # divides every width. If unset, the four-bit block divides those that are chosen
    samples: int | None = None
    held_out: int = DEFAULT_HELD_OUT


def _check_arguments(config: Config, target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists and is not empty. Choose another OUT")
    unread = [key for key in changed_keys(config) if not key.startswith(READ_KEYS) or key in UNREAD_KEYS]
    if unread:
        raise UserError(f"Pruning does not read {', '.join(unread)}. Leave that out")


def _read_inputs(config: Config, request: PruneRequest) -> Inputs:
    """Tokenizes no more of the data than is needed. An adapter is merged into its base."""
    data = config.data
    if data.max_samples is None and not data.val_fraction:
        data = replace(data, max_samples=(request.samples or DEFAULT_SAMPLES) + request.held_out)
    inputs = read_inputs(replace(config, data=data), ["train", "val"], "eval")
    return replace(inputs, student=merged_for_export(inputs.student)) if inputs.student.spec.adapters else inputs


def _asked_sizes(request: PruneRequest, cutter: ConfigCutter) -> ModelSizes:
    sizes = dict(request.sizes)
    if "mlp_width" in sizes and "mlp_width" not in cutter.sizes and "expert_width" not in sizes:
        log.info("This model's only MLPs are its experts, so --mlp-width cuts those")
        sizes["expert_width"] = sizes.pop("mlp_width")
    if request.multiple_of is None:
        return sizes
    rounded = rounded_down(cutter, sizes, request.multiple_of)
    if request.parameters is not None:  # the search may cut the others further
        rounded = {dimension: rounded[dimension] for dimension in sizes}
    if rounded != sizes:
        log.info("With --multiple-of %d, the sizes are %s", request.multiple_of, as_flags(rounded))
    return rounded


def _checked_multiple(search: Callable[[int], ShapeSearch], given: int | None) -> int:
    """Returns what divides the widths that `--parameters` chooses, and refuses a count that is out of reach."""
    if given is not None:
        search(given).check_budget()
        return given
    with suppress(UserError):
        search(BLOCK).check_budget()
        return BLOCK
    search(1).check_budget()
    log.warning("No such shape has only widths that %d divides, so some will not go into four bits", BLOCK)
    return 1


def _carried_parameters(original: Pretrained, is_cut: bool) -> int:
    return sum(math.prod(tensor.shape) for tensor in carried_tensors(original, is_cut).values())


def _runnable(config: Config, shapes: list[PrunedShape]) -> list[PrunedShape]:
    """Returns the shapes that fit the original's layout, on which the result is measured."""
    parallel = config.parallel
    degrees = (launched_world_size(), parallel.tp, parallel.pp, parallel.ep)
    errors = [layout_error(*degrees, 1, {"pruned model": shape.spec}) for shape in shapes]
    if all(errors):
        raise UserError(f"The layout does not fit: {errors[0]}. Use parallel.pp, which always does")
    return [shape for shape, error in zip(shapes, errors, strict=True) if error is None]


def _load(inputs: Inputs, model: Pretrained, mesh: Mesh) -> Transformer:
    """Loads a model with equally many layers on each stage. The original keeps a split that the user has set."""
    parallel = inputs.config.parallel
    chunk_layers = split_evenly(model.spec.layers, len(inputs.chunk_layers))
    is_split_by_user = parallel.first_stage_layers is not None or parallel.last_stage_layers is not None
    if is_split_by_user and model.spec.layers == inputs.student.spec.layers:
        chunk_layers = inputs.chunk_layers
    release_memory(mesh.device)  # that of the model before
    transformer = build_model(replace(inputs, student=model, chunk_layers=chunk_layers), mesh)
    load_weights(transformer, model.weights())
    return transformer


def _rounds(batcher: MicroBatcher, dataset: Dataset, samples: Sequence[int]) -> Iterator[list[MicroBatch]]:
    size = ROUND_SAMPLES * batcher.mesh.dp.size
    display = ProgressDisplay("sample", 0, len(samples))
    for start in range(0, len(samples), size):
        yield batcher.micro_batches(dataset, samples[start : start + size])
        display.update(min(start + size, len(samples)), "")
    display.close()


def _study_original(inputs: Inputs, samples: CalibrationSamples, mesh: Mesh) -> tuple[Importance, OriginalPredictions]:
    """Runs all the original's forward passes. Its layers are freed on return."""
    sizes = choose_sizes(inputs, mesh)
    model = _load(inputs, inputs.student, mesh)
    batcher = build_batcher(inputs, model, sizes.micro_batch_tokens, sizes.tree_tokens, reads_every_token=True)
    importance = measure_importance(model, _rounds(batcher, inputs.datasets["train"], samples.ranking))
    targets = int(samples.measured_on.target_counts[samples.measured].sum())
    return importance, OriginalPredictions(model, batcher.micro_batches(samples.measured_on, samples.measured), targets)


def _report(record: PruningRecord) -> None:
    for name, before in record.original_sizes.items():
        if (after := record.sizes.get(name, 0)) != before:
            log.info("%s: %d -> %d", name.replace("_", " "), before, after)
    if dropped := sorted(set(range(record.original_sizes["layers"])) - set(record.kept_layers)):
        log.info("dropped layers: %s", ", ".join(map(str, dropped)))
    share = record.parameters / record.original_parameters
    log.info("parameters: %s (%.1f%% of %s)", f"{record.parameters:,}", 100 * share, f"{record.original_parameters:,}")
    log.info("KL from the original: %s", record.describe_kl())


def _prune(inputs: Inputs, target: Path, request: PruneRequest) -> PruningRecord:
    config = inputs.config
    original = inputs.student
    cutter = ConfigCutter(original)
    sizes = _asked_sizes(request, cutter)
    # With any layers for now, so that what cannot work is refused before a weight is read.
    _runnable(config, [shape_for(cutter, sizes)])
    samples = choose_samples(inputs.datasets, request.samples, request.held_out)
    uncut_parameters = _carried_parameters(original, is_cut=True)
    budget = request.parameters
    search = partial(ShapeSearch, cutter, sizes, budget or 0, uncut_parameters)
    multiple = 1 if budget is None else _checked_multiple(search, request.multiple_of)

    with join_mesh(inputs) as mesh:
        on_main_rank(mesh.host, lambda: check_writable(target))
        check_ranks_share(target.parent, mesh.host, "OUT")
        importance, predictions = _study_original(inputs, samples, mesh)
        shapes = [shape_for(cutter, sizes, importance.least_useful_layers)]
        if budget is not None:
            shapes = search(multiple, importance.least_useful_layers).shapes()

        trials = []
        for shape in _runnable(config, shapes):
            with only_warnings():
                kl = predictions.kl(_load(inputs, WeightCutter(original, importance, shape).pruned(), mesh))
            if budget is not None:
                parameters = count_parameters(shape.spec) + uncut_parameters
                log.info("tried %s: %s parameters, KL %.4f", as_flags(sizes_of(shape.spec)), f"{parameters:,}", kl)
            trials.append((kl, shape))

        kl, shape = min(trials, key=lambda trial: (math.isnan(trial[0]), trial[0]))
        weight_cutter = WeightCutter(original, importance, shape)
        is_cut = shape.config != original.config
        record = PruningRecord(
            original=public_name(original.name),
            original_sizes={str(name): size for name, size in cutter.sizes.items()},
            original_parameters=count_parameters(original.spec) + _carried_parameters(original, is_cut=False),
            sizes={str(name): size for name, size in sizes_of(shape.spec).items()},
            parameters=count_parameters(shape.spec) + _carried_parameters(original, is_cut),
            kept_layers=list(shape.kept_layers),
            kept_hidden=weight_cutter.kept_hidden.tolist(),
            samples=len(samples.ranking),
            kl=kl,
            kl_samples=len(samples.measured),
            is_held_out=samples.is_held_out,
        )
        card = record.card(front_matter(origin_of(original)._replace(is_pruned=True)))
        export_model(weight_cutter.pruned(), target, mesh.host, card, {RECORD_FILE: record.as_json()})
    return record


def prune(config: Config, target: Path, request: PruneRequest) -> PruningRecord:
    """Writes `config.model.path`, pruned on `config.data.train`, to `target`. Every rank must call this."""
    _check_arguments(config, target)
    with meet_ranks(config):
        record = _prune(_read_inputs(config, request), target, request)
    _report(record)
    log.info("Wrote %s", target)
    return record
