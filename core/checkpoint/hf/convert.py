"""Writes Hugging Face folders: from a checkpoint, from the ranks' memory, or from a merged or pruned model.

Tensors are streamed a block at a time, so a conversion never holds a whole model.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stillhouse.core.checkpoint.hf.card import CARD_FILE, merged_card
from stillhouse.core.checkpoint.hf.folders import SMALL_FILES, WEIGHT_FILES
from stillhouse.core.checkpoint.hf.int4 import Int4Packer
from stillhouse.core.checkpoint.hf.merging import merged_for_export
from stillhouse.core.checkpoint.hf.peft_format import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PEFT_PREFIX,
    is_adapter,
    with_both_names,
)
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.hf.tokenizer_class import with_same_ids
from stillhouse.core.checkpoint.hf.weight_formats import expert_matrices, with_published_stacks
from stillhouse.core.checkpoint.index import INDEX_NAME, Checkpoint
from stillhouse.core.checkpoint.publishing import Files, write_folder
from stillhouse.core.checkpoint.rounding import Precision, kept_in_fp32
from stillhouse.core.checkpoint.tensors import ComputedPiece, Snapshot, StoredTensor, Tensors
from stillhouse.core.data.tokens.images import PROCESSOR_FILES
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.files import read_json, read_text
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import ALONE

SHARD_BYTES = 5 * 10**9
COPIED_FILES = (*SMALL_FILES, CARD_FILE, "tokenizer.model.v*", "*.py", "additional_chat_templates/*.jinja")
OUTDATED_FILES = (ADAPTER_CONFIG, "quantize_config.json", "quant_config.json")  # in a merged or pruned model
DTYPE_KEYS = ["dtype", "torch_dtype"]

FilePlan = dict[str, Tensors]  # the tensors that each weight file will hold, by the file's name


def split_into_shards(tensors: Tensors, shard_bytes: int) -> list[Tensors]:
    """Returns consecutive groups of at most `shard_bytes`. A larger tensor gets a shard to itself."""
    shards: list[Tensors] = [{}]
    used_bytes = 0
    for name, tensor in tensors.items():
        if shards[-1] and used_bytes + tensor.nbytes > shard_bytes:
            shards.append({})
            used_bytes = 0
        shards[-1][name] = tensor
        used_bytes += tensor.nbytes
    return shards


def _plan_model_files(exported: Tensors, shard_bytes: int) -> FilePlan:
    shards = split_into_shards(exported, shard_bytes)
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _plan_adapter_file(exported: Tensors, peft_config: dict[str, Any]) -> FilePlan:
    named = with_both_names(exported, peft_config)
    return {ADAPTER_WEIGHTS: {PEFT_PREFIX + name: tensor for name, tensor in named.items()}}


def small_files(folder: Path, patterns: Sequence[str] = COPIED_FILES) -> dict[str, Path]:
    """Returns the folder's config, tokenizer, card and model code, but no index of weights."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path for path in paths if path.name not in (*WEIGHT_FILES, INDEX_NAME)}


def _with_dtype(
    config: dict[str, Any], dtype: torch.dtype | None, weights: Tensors, precision: Precision
) -> dict[str, Any]:
    """Returns a model's `config`, stating `dtype` or else the widest of `weights`, at its top and in its parts."""
    if dtype is None:
        dtypes = (tensor.dtype for name, tensor in weights.items() if not precision.keeps(name))
        dtype = max(dtypes, key=lambda each: (each.is_floating_point, each.itemsize))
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


def _export(target: Path, plan: FilePlan, files: Files, ranks: Group) -> None:
    """Writes a Hugging Face folder. The ranks take turns with the files of `plan`, and the first adds `files`."""
    if len(plan) > 1:
        total_size = sum(tensor.nbytes for shard in plan.values() for tensor in shard.values())
        weight_map = {name: file_name for file_name, shard in plan.items() for name in shard}
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        files = {**files, "model.safetensors.index.json": index}
    write_folder(target, ranks, dict(list(plan.items())[ranks.index :: ranks.size]), files)


def to_hugging_face(
    checkpoint: Checkpoint,
    target: Path,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    ranks: Group = ALONE,
    extra_files: Files | None = None,
    family: str | None = None,
    dequantize: bool = False,
) -> None:
    """Exports a checkpoint's model or adapter, as `dtype` or as it is stored. `family` is a run's `model.family`.

    Projections that lie on the four-bit grid are packed, unless `dequantize` is set.
    """
    files = {**small_files(checkpoint.folder), **(extra_files or {})}
    weights = checkpoint.weights
    was_trained = bool(checkpoint.state)  # a model that was only imported keeps its tensors and files as they are
    precision = Precision.of(checkpoint.state) if was_trained else Precision(kept_fp32=kept_in_fp32(weights))
    if ADAPTER_CONFIG in checkpoint.files:
        plan = _plan_adapter_file(precision.exported(weights, dtype), read_json(checkpoint.folder / ADAPTER_CONFIG))
    else:
        config_path = checkpoint.folder / "config.json"
        config = read_json(config_path)
        exported = precision.exported(weights, dtype)
        if was_trained:
            spec = read_spec(config, str(config_path), family)
            if checkpoint.is_int4 and not dequantize:
                packer = Int4Packer(spec, config)
                exported = packer.with_stacks(exported)
                config |= packer.config_entries(exported)
                exported = packer.pack(exported)
            exported = with_published_stacks(exported, spec)
        plan = _plan_model_files(exported, shard_bytes)
        if was_trained or dtype is not None:  # training keeps fp32 weights, whatever the config said
            files["config.json"] = _with_dtype(config, dtype, weights, precision)
    _export(target, plan, with_same_ids(files) if was_trained else files, ranks)


def _source_files(model: Pretrained) -> Files:
    """Returns the small files of a plain model. If it was an adapter, its base gives those that it lacks."""
    assert model.folder is not None
    files = {name: path for name, path in small_files(model.folder.path).items() if name not in OUTDATED_FILES}
    if model.base is None or model.base.folder is None:
        return files
    return small_files(model.base.folder.path, ("*.py", "generation_config.json", *PROCESSOR_FILES)) | files


def merge_adapter(
    model: Pretrained, target: Path, dtype: torch.dtype | None, shard_bytes: int, extra_files: Files
) -> None:
    """Exports the plain model that results from adding `model`'s adapter to its base."""
    assert model.folder is not None and model.base is not None
    plain = merged_for_export(model, dtype)
    weights = with_published_stacks(plain.weights(), plain.spec)
    files = {**_source_files(model), **extra_files}
    # An adapter without a tokenizer has its base's folder, whose card is about another model.
    card = files.get(CARD_FILE, "") if is_adapter(model.folder) else ""
    files[CARD_FILE] = merged_card(read_text(card) if isinstance(card, Path) else card, model)
    precision = Precision(kept_fp32=kept_in_fp32(model.base.weights()))
    files["config.json"] = _with_dtype(plain.exported_config, dtype, weights, precision)
    _export(target, _plan_model_files(precision.exported(weights, None), shard_bytes), with_same_ids(files), ALONE)


def dequantize_model(model: Pretrained, target: Path, dtype: torch.dtype | None, shard_bytes: int) -> None:
    """Exports a quantized model with plain weights of the same values."""
    weights = with_published_stacks(model.weights(), model.spec)
    precision = Precision(kept_fp32=kept_in_fp32(weights))
    files = {**_source_files(model), "config.json": _with_dtype(model.exported_config, dtype, weights, precision)}
    _export(target, _plan_model_files(precision.exported(weights, dtype), shard_bytes), with_same_ids(files), ALONE)


def export_model(model: Pretrained, target: Path, ranks: Group, card: str, notes: Files) -> None:
    """Exports a model whose config and lazy weights were derived from its folder's. Each tensor keeps its dtype."""
    exported = Precision().exported(with_published_stacks(model.weights(), model.spec), dtype=None)
    files = {**_source_files(model), "config.json": model.exported_config, CARD_FILE: card, **notes}
    _export(target, _plan_model_files(exported, SHARD_BYTES), with_same_ids(files), ranks)


class _HeldBox(NamedTuple):
    holder: int  # the index of the rank whose snapshot has the box
    box: Box
    dtype: torch.dtype


def _joined(boxes: Sequence[_HeldBox], values: dict[Box, Tensor]) -> Tensors:
    """Returns the whole tensors that `boxes` make up. A box's `values` need to be there only once it is read."""
    pieces = defaultdict(list)
    for _, box, _ in boxes:
        pieces[box.name].append(ComputedPiece(partial(values.__getitem__, box), box.offset, box.size))
    layouts = {box.name: (box.global_shape, dtype) for _, box, dtype in boxes}
    return {name: StoredTensor(shape, dtype, tuple(pieces[name])) for name, (shape, dtype) in layouts.items()}


def _send_to_writers(
    boxes: Sequence[_HeldBox], values: dict[Box, Tensor], writers: dict[str, int], ranks: Group
) -> None:
    """Adds each box to the `values` of the rank whose index `writers` gives for its tensor's name."""
    transfers = []
    # All ranks go through the boxes in one order, so each send meets the receive that is meant for it.
    for holder, box, dtype in boxes:
        writer = writers[box.name]
        if ranks.index == holder != writer:
            transfers.append(dist.isend(values[box], ranks.ranks[writer], ranks.handle))
        elif ranks.index == writer != holder:
            values[box] = torch.empty(box.size, dtype=dtype)
            transfers.append(dist.irecv(values[box], ranks.ranks[holder], ranks.handle))
    for transfer in transfers:
        assert transfer is not None
        transfer.wait()


def export_snapshot(
    snapshot: Snapshot,
    target: Path,
    spec: ModelSpec,
    carried: Tensors,
    files: Files,
    dtype: torch.dtype,
    precision: Precision,
    ranks: Group,
    as_int4: bool = False,
) -> None:
    """Exports what `to_hugging_face` would, from the ranks' host memory and with no checkpoint in between."""
    # Every rank knows all boxes, in one order. It has the values of its own, and later of those that it writes.
    boxes = [
        _HeldBox(holder, box, box_dtype)
        for holder, held in enumerate(gather_objects([(box, tensor.dtype) for box, tensor in snapshot], ranks))
        for box, box_dtype in held
    ]
    values = dict(snapshot)
    weights = _joined(boxes, values) | carried

    if ADAPTER_CONFIG in files:
        plan = _plan_adapter_file(precision.exported(weights, dtype), files[ADAPTER_CONFIG])
        writers = dict.fromkeys(weights, 0)
    else:
        config = files["config.json"]
        exported = precision.exported(weights, dtype)
        packer = Int4Packer(spec, config) if as_int4 else None
        if packer is not None:
            exported = packer.with_stacks(exported)
            config = config | packer.config_entries(exported)
        # A writer holds its files' values in memory, so the model is cut into at least as many as there are ranks.
        total_bytes = sum(tensor.nbytes for tensor in exported.values())
        plan = _plan_model_files(exported, min(SHARD_BYTES, math.ceil(total_bytes / ranks.size)))
        writers = {name: number % ranks.size for number, shard in enumerate(plan.values()) for name in shard}
        for stack, by_expert in expert_matrices(spec).items():
            if stack in writers:  # it may have been made of those
                writers |= {name: writers[stack] for names in by_expert for name in names}
        if packer is not None:
            plan = {file_name: packer.pack(shard) for file_name, shard in plan.items()}
        plan = {file_name: with_published_stacks(shard, spec) for file_name, shard in plan.items()}
        files = {**files, "config.json": _with_dtype(config, dtype, weights, precision)}
    # All transfers come before any write, so that a full disk leaves no rank waiting for one.
    _send_to_writers(boxes, values, writers, ranks)
    _export(target, plan, with_same_ids(files), ranks)
