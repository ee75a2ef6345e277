"""Writes Hugging Face folders from checkpoints, from memory and from merged adapters, and checkpoints from them.

Tensors are streamed a block at a time, so a conversion never holds a whole model.
"""

import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.core.checkpoint.hf.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PEFT_PREFIX,
    is_adapter,
    with_both_names,
)
from stillhouse.core.checkpoint.hf.card import CARD_FILE, merged_card
from stillhouse.core.checkpoint.hf.folders import SMALL_FILES, WEIGHT_FILES
from stillhouse.core.checkpoint.hf.fused_experts import with_published_stacks
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.hf.surgery import merged
from stillhouse.core.checkpoint.index import (
    CARRIED,
    INDEX_NAME,
    Checkpoint,
    SavedBox,
    ShardFile,
    piece_key,
    write_index,
)
from stillhouse.core.checkpoint.tensors import (
    ComputedPiece,
    PendingTensor,
    Snapshot,
    StoredTensor,
    Tensors,
    write_tensors,
)
from stillhouse.core.data.tokens.images import PROCESSOR_FILES
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.spec import ModelSpec, is_selection_bias
from stillhouse.core.utils.errors import on_every_rank, on_main_rank
from stillhouse.core.utils.files import (
    flush_to_disk,
    partial_path,
    publish,
    read_json,
    read_text,
    write_json,
    write_text,
    writing,
)
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group

SHARD_BYTES = 5 * 10**9
ONE_PROCESS = Group()
COPIED_FILES = (*SMALL_FILES, CARD_FILE, "tokenizer.model.v*", "*.py", "additional_chat_templates/*.jinja")
DTYPE_KEYS = ["dtype", "torch_dtype"]

FilePlan = dict[str, list[PendingTensor]]  # the tensors that each weight file will hold, by the file's name
ExtraFiles = Mapping[str, Any]  # more files for an export, by name: each is text, or an object to write as JSON
T = TypeVar("T")


def _split_into_shards(tensors: Sequence[PendingTensor], shard_bytes: int) -> list[list[PendingTensor]]:
    """Returns consecutive groups of at most `shard_bytes`. A larger tensor gets a shard to itself."""
    shards: list[list[PendingTensor]] = [[]]
    used_bytes = 0
    for tensor in tensors:
        if shards[-1] and used_bytes + tensor.nbytes > shard_bytes:
            shards.append([])
            used_bytes = 0
        shards[-1].append(tensor)
        used_bytes += tensor.nbytes
    return shards


def _pending_weights(weights: Tensors, dtype: torch.dtype | None) -> list[PendingTensor]:
    """Returns the weights as an export holds them: cast to `dtype`, but for carried tensors and selection biases."""
    tensors = []
    for name, stored in weights.items():
        if name.startswith(CARRIED):
            tensors.append(PendingTensor.from_stored(name.removeprefix(CARRIED), stored))
        else:
            tensors.append(PendingTensor.from_stored(name, stored, None if is_selection_bias(name) else dtype))
    return tensors


def _plan_model_files(weights: Tensors, dtype: torch.dtype | None, shard_bytes: int) -> FilePlan:
    shards = _split_into_shards(_pending_weights(weights, dtype), shard_bytes)
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _plan_adapter_file(weights: Tensors, peft_config: dict[str, Any], dtype: torch.dtype | None) -> FilePlan:
    renamed = {PEFT_PREFIX + name: stored for name, stored in with_both_names(weights, peft_config).items()}
    return {ADAPTER_WEIGHTS: _pending_weights(renamed, dtype)}


def _file_writers(plan: FilePlan, ranks: Group) -> dict[str, int]:
    """Returns the index of the rank that writes each file. The ranks take turns."""
    return {file_name: number % ranks.size for number, file_name in enumerate(plan)}


def _write_weight_files(folder: Path, plan: FilePlan, ranks: Group) -> None:
    """Writes this rank's share of the files."""
    for file_name, writer in _file_writers(plan, ranks).items():
        if writer == ranks.index:
            write_tensors(folder / file_name, plan[file_name])
            flush_to_disk(folder / file_name)  # the first rank cannot flush what another node wrote


def _weights_index(plan: FilePlan) -> ExtraFiles:
    """Returns transformers' index of the weight files, which a single file does not need."""
    if len(plan) <= 1:
        return {}
    total_size = sum(tensor.nbytes for tensors in plan.values() for tensor in tensors)
    weight_map = {tensor.key: file_name for file_name, tensors in plan.items() for tensor in tensors}
    return {"model.safetensors.index.json": {"metadata": {"total_size": total_size}, "weight_map": weight_map}}


def _copy_small_files(source: Path, folder: Path, only: Sequence[str] = COPIED_FILES) -> None:
    """Copies the config, the tokenizer, the card and the model's own code, but no index of weights."""
    for pattern in only:
        for path in source.glob(pattern):
            if path.name in (*WEIGHT_FILES, INDEX_NAME):
                continue
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _widest_dtype(plan: FilePlan) -> torch.dtype:
    dtypes = (tensor.dtype for tensors in plan.values() for tensor in tensors if not is_selection_bias(tensor.key))
    return max(dtypes, key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Returns a model's `config`, stating `dtype` at its top and in the configs of its parts."""
    # Older transformers releases call the key `torch_dtype`. The config keeps whichever names it has, or gets both.
    dtype_keys = [key for key in DTYPE_KEYS if key in config] or DTYPE_KEYS
    dtype_name = str(dtype).removeprefix("torch.")
    dtype_entries = dict.fromkeys(dtype_keys, dtype_name)
    config = config | dtype_entries
    for part in ("text_config", "vision_config"):
        if config.get(part):
            stale_keys = [key for key in DTYPE_KEYS if key in config[part]]
            config[part] = config[part] | dtype_entries | dict.fromkeys(stale_keys, dtype_name)
    return config


def build_folder(
    target: Path, ranks: Group, fill: Callable[[Path], T], finish: Callable[[Path, list[T]], None]
) -> None:
    """Builds a hidden folder and renames it, so that `target` appears whole or not at all.

    Every rank calls `fill` on it. The first then calls `finish`, with what each rank's `fill` returned.
    """
    hidden = partial_path(target)

    def prepare() -> None:
        with writing(target):
            shutil.rmtree(hidden, ignore_errors=True)
            hidden.mkdir(parents=True)

    def fill_share() -> T:
        with writing(target):
            return fill(hidden)

    def finish_and_publish(results: list[T]) -> None:
        with writing(target):
            finish(hidden, results)
            publish(target)

    try:
        # The ranks meet after each phase, and one rank's failure stops them all.
        on_main_rank(ranks, prepare)
        results = gather_objects(on_every_rank(ranks, fill_share), ranks)
        on_main_rank(ranks, lambda: finish_and_publish(results))
    finally:
        if ranks.index == 0:
            shutil.rmtree(hidden, ignore_errors=True)


def _export(target: Path, plan: FilePlan, ranks: Group, describe: Callable[[Path], None], files: ExtraFiles) -> None:
    """Writes a Hugging Face folder: the weights of `plan`, the small files that `describe` adds, and then `files`."""

    def finish(folder: Path, _: object) -> None:
        describe(folder)
        for name, content in {**_weights_index(plan), **files}.items():
            if isinstance(content, str):
                write_text(folder / name, content)
            else:
                write_json(folder / name, content)

    build_folder(target, ranks, lambda folder: _write_weight_files(folder, plan, ranks), finish)


def to_hugging_face(
    checkpoint: Checkpoint,
    target: Path,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    ranks: Group = ONE_PROCESS,
    files: ExtraFiles | None = None,
) -> None:
    """Exports a checkpoint's model or adapter, as `dtype` or as it is stored."""
    files = dict(files or {})
    if ADAPTER_CONFIG in checkpoint.files:
        plan = _plan_adapter_file(checkpoint.weights, read_json(checkpoint.folder / ADAPTER_CONFIG), dtype)
    else:
        config_path = checkpoint.folder / "config.json"
        config = read_json(config_path)
        weights = checkpoint.weights
        was_trained = bool(checkpoint.state)  # a model that was only imported keeps its tensors and config as they are
        if was_trained:
            weights = with_published_stacks(weights, read_spec(config, str(config_path)))
        plan = _plan_model_files(weights, dtype, shard_bytes)
        if was_trained or dtype is not None:  # training keeps fp32 weights, whatever the config said
            files["config.json"] = _with_dtype(config, dtype or _widest_dtype(plan))
    _export(target, plan, ranks, partial(_copy_small_files, checkpoint.folder), files)


def export_snapshot(
    snapshot: Snapshot,
    target: Path,
    *,
    spec: ModelSpec,
    carried: Tensors,
    describe_model: Callable[[Path], None],
    dtype: torch.dtype,
    ranks: Group,
    notes: ExtraFiles,
) -> None:
    """Exports what `to_hugging_face` would, from the ranks' host memory and with no checkpoint in between."""
    scattered = ScatteredTensors(snapshot, ranks)
    weights = scattered.tensors | carried
    has_adapter = any(".lora_" in name for name in scattered.tensors)
    if has_adapter:
        plan = {}  # the first rank makes it below, once it has the adapter's config
        tensor_writers = dict.fromkeys(weights, 0)
    else:
        weights = with_published_stacks(weights, spec)
        # A writer holds its files' values in memory, so the model is cut into at least as many as there are ranks.
        total_bytes = sum(tensor.nbytes for tensor in _pending_weights(weights, dtype))
        plan = _plan_model_files(weights, dtype, min(SHARD_BYTES, -(-total_bytes // ranks.size)))
        file_writers = _file_writers(plan, ranks)
        tensor_writers = {tensor.key: file_writers[file_name] for file_name in plan for tensor in plan[file_name]}
    # All transfers come before any write, so that a full disk leaves no rank waiting for one.
    scattered.send_to_writers(tensor_writers)

    def describe(folder: Path) -> None:
        describe_model(folder)
        if has_adapter:
            _write_weight_files(
                folder, _plan_adapter_file(weights, read_json(folder / ADAPTER_CONFIG), dtype), ONE_PROCESS
            )
        else:
            write_json(folder / "config.json", _with_dtype(read_json(folder / "config.json"), dtype))

    _export(target, plan, ranks, describe, notes)


def _copy_model_files(model: Pretrained, folder: Path) -> None:
    """Copies the small files of a plain model. If it was an adapter, its base gives those that it lacks."""
    assert model.folder is not None
    if model.base is not None and model.base.folder is not None:
        _copy_small_files(model.base.folder.path, folder, only=("*.py", "generation_config.json", *PROCESSOR_FILES))
    _copy_small_files(model.folder.path, folder)
    (folder / ADAPTER_CONFIG).unlink(missing_ok=True)


def merge_adapter(
    model: Pretrained, target: Path, dtype: torch.dtype | None, shard_bytes: int, files: ExtraFiles
) -> None:
    """Exports the plain model that results from adding `model`'s adapter to its base.

    `files` take the place of those in `model.folder`.
    """
    assert model.folder is not None and model.base is not None
    plain = merged(model)
    plan = _plan_model_files(with_published_stacks(plain.weights(), plain.spec), dtype, shard_bytes)
    adapter_card = ""
    if is_adapter(model.folder):  # one without a tokenizer has its base's folder, whose card is about another model
        card_path = model.folder.path / CARD_FILE
        adapter_card = read_text(card_path) if card_path.is_file() else files.get(CARD_FILE, "")
    own_files = {
        CARD_FILE: merged_card(adapter_card, model.name, model.base.name),
        "config.json": _with_dtype(plain.config, dtype or _widest_dtype(plan)),
    }
    _export(target, plan, ONE_PROCESS, partial(_copy_model_files, model), {**files, **own_files})


def export_model(model: Pretrained, target: Path, ranks: Group, card: str, notes: ExtraFiles) -> None:
    """Exports a model whose config and lazy weights were derived from its folder's. Each tensor keeps its dtype."""
    plan = _plan_model_files(with_published_stacks(model.weights(), model.spec), None, SHARD_BYTES)
    files = {"config.json": model.config, CARD_FILE: card, **notes}
    _export(target, plan, ranks, partial(_copy_model_files, model), files)


def from_hugging_face(source: Pretrained, target: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Imports a model as a checkpoint of step 0, with its tensors, names and dtypes as they are."""
    source.weights()  # refuses a model that could not be trained
    assert source.folder is not None
    source_path = source.folder.path

    boxes_by_key = {}
    tensors = []
    for name, stored in source.folder.tensors().items():
        box = Box.whole(name, stored.shape)
        boxes_by_key[piece_key(box)] = SavedBox(box, stored.dtype)
        tensors.append(PendingTensor.from_stored(piece_key(box), stored))

    def fill(folder: Path) -> list[ShardFile]:
        _copy_small_files(source_path, folder)
        shard_files = []
        for number, shard in enumerate(_split_into_shards(tensors, shard_bytes)):
            file_name = f"shard-{number:05}.safetensors"
            digest = write_tensors(folder / file_name, shard)
            shard_files.append(ShardFile(file_name, digest, boxes=[boxes_by_key[tensor.key] for tensor in shard]))
        return shard_files

    build_folder(target, ONE_PROCESS, fill, lambda folder, shards: write_index(folder, 0, {}, shards[0]))


class _BoxId(NamedTuple):
    holder: int  # the index of the rank whose snapshot has the box
    number: int  # its place in that snapshot


class ScatteredTensors:
    """Whole tensors whose boxes lie in the host memory of several ranks.

    Every rank makes one, and knows the names and shapes of all `tensors` from then on. After all have called
    `send_to_writers`, a rank can read the values of the tensors that it is the writer of.
    """

    def __init__(self, snapshot: Snapshot, ranks: Group) -> None:
        self._ranks = ranks

        # The values differ by rank: at first those of its snapshot, and later also those that it has received.
        self._local_values: dict[_BoxId, Tensor] = {}
        for number, (_, values) in enumerate(snapshot):
            self._local_values[_BoxId(ranks.index, number)] = values

        # The boxes of all ranks, the same and in the same order everywhere.
        self._boxes: dict[_BoxId, Box] = {}
        self._dtypes: dict[str, torch.dtype] = {}  # by the tensor's name
        local_boxes = [(box, values.dtype) for box, values in snapshot]
        for holder, boxes in enumerate(gather_objects(local_boxes, ranks)):
            for number, (box, dtype) in enumerate(boxes):
                self._boxes[_BoxId(holder, number)] = box
                self._dtypes[box.name] = dtype

        self.tensors = self._lazy_tensors()

    def _lazy_tensors(self) -> Tensors:
        shapes = {}
        pieces = defaultdict(list)
        for box_id, box in self._boxes.items():
            # The values are looked up when the piece is read, because they may not have arrived yet. The lookup
            # does not refer to `self`: with no reference cycle, the snapshot is freed as soon as it is written.
            look_up = partial(self._local_values.__getitem__, box_id)
            pieces[box.name].append(ComputedPiece(look_up, box.offset, box.size))
            shapes[box.name] = box.global_shape
        return {name: StoredTensor(shape, self._dtypes[name], tuple(pieces[name])) for name, shape in shapes.items()}

    def send_to_writers(self, writers: Mapping[str, int]) -> None:
        """Sends each box to the rank whose index `writers` gives for its tensor's name."""
        group = self._ranks
        transfers = []
        # All ranks go through the boxes in one order, so each send meets the receive that is meant for it.
        for box_id, box in self._boxes.items():
            holder = box_id.holder
            writer = writers[box.name]
            if holder == writer:
                continue
            if group.index == holder:
                transfers.append(dist.isend(self._local_values[box_id], group.ranks[writer], group.handle))
            elif group.index == writer:
                self._local_values[box_id] = torch.empty(box.size, dtype=self._dtypes[box.name])
                transfers.append(dist.irecv(self._local_values[box_id], group.ranks[holder], group.handle))
        for transfer in transfers:
            assert transfer is not None
            transfer.wait()
