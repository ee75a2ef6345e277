"""Streams tensors between Stillhouse checkpoints and Hugging Face folders."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.checkpoint.adapters import ADAPTER_CONFIG, ADAPTER_FILES, PEFT_PREFIX
from stillhouse.core.checkpoint.folders import SMALL_FILES, WEIGHT_FILES
from stillhouse.core.checkpoint.gathering import ScatteredTensors, Snapshot
from stillhouse.core.checkpoint.index import CARRIED, INDEX_NAME, Checkpoint, ShardRecord, piece_key, write_index
from stillhouse.core.checkpoint.merging import merged
from stillhouse.core.checkpoint.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import Entry, Tensors, write_tensors
from stillhouse.core.errors import on_every_rank
from stillhouse.core.files import flush_to_disk, partial_path, publish, read_json, write_json, writing
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.mesh import Group

SHARD_BYTES = 5 * 10**9


def _fill_shards(entries: Sequence[Entry], shard_bytes: int) -> list[list[Entry]]:
    shards: list[list[Entry]] = [[]]
    for entry in entries:
        if shards[-1] and sum(member.nbytes for member in shards[-1]) + entry.nbytes > shard_bytes:
            shards.append([])
        shards[-1].append(entry)
    return shards


def _build_folder(target: Path, ranks: Group, fill: Callable[[Path], None]) -> None:
    """`fill` runs on every rank. `target` appears whole or not at all."""
    partial = partial_path(target)

    def phase(action: Callable[[], object], everywhere: bool = False) -> None:
        def guarded() -> None:
            with writing(target):
                if everywhere or ranks.index == 0:
                    action()

        on_every_rank(ranks, guarded)

    try:
        phase(lambda: shutil.rmtree(partial, ignore_errors=True))
        phase(lambda: partial.mkdir(parents=True))
        phase(lambda: fill(partial), everywhere=True)
        phase(lambda: publish(target))
    finally:
        if ranks.index == 0:
            shutil.rmtree(partial, ignore_errors=True)


def _copy_small_files(source: Path, folder: Path) -> None:
    for pattern in (*SMALL_FILES, "*.py", "additional_chat_templates/*.jinja"):
        for path in source.glob(pattern):
            if path.name not in (*WEIGHT_FILES, INDEX_NAME):
                copy = folder / path.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)


def _entries(weights: Tensors, dtype: torch.dtype | None) -> list[Entry]:
    return [
        Entry.copying(name.removeprefix(CARRIED), stored, None if name.startswith(CARRIED) else dtype)
        for name, stored in weights.items()
    ]


def _record_dtype(folder: Path, config: dict[str, Any], entries: Sequence[Entry], dtype: torch.dtype | None) -> None:
    widest = dtype or max((entry.dtype for entry in entries), key=lambda kind: (kind.is_floating_point, kind.itemsize))
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    stated = dict.fromkeys(keys, str(widest).removeprefix("torch."))
    parts = {key: part | stated for key, part in config.items() if key in ("text_config", "vision_config") and part}
    write_json(folder / "config.json", config | parts | stated)


def _write_model(folder: Path, entries: Sequence[Entry], shard_bytes: int, ranks: Group) -> None:
    shards = _fill_shards(entries, shard_bytes)
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    names = names if len(shards) > 1 else ["model.safetensors"]
    for number in range(ranks.index, len(shards), ranks.size):
        write_tensors(folder / names[number], shards[number])
        flush_to_disk(folder / names[number])
    if len(shards) > 1 and ranks.index == 0:
        places = {entry.key: name for name, shard in zip(names, shards, strict=True) for entry in shard}
        metadata = {"total_size": sum(entry.nbytes for entry in entries)}
        write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": places})


def to_hugging_face(
    checkpoint: Checkpoint,
    target: Path,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    ranks: Group = Group(),  # noqa: B008
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Writes a model or an adapter, as `dtype` or as it is stored. `notes` are more JSON files, by name."""
    prefix = PEFT_PREFIX if ADAPTER_CONFIG in checkpoint.files else ""
    entries = _entries({prefix + name: stored for name, stored in checkpoint.weights.items()}, dtype)

    def fill(folder: Path) -> None:
        if not prefix:
            _write_model(folder, entries, shard_bytes, ranks)
        if ranks.index:
            return
        _copy_small_files(checkpoint.folder, folder)
        if prefix:
            write_tensors(folder / ADAPTER_FILES[0], entries)
        elif dtype is not None or checkpoint.state:  # training keeps fp32 weights, whatever the config said
            _record_dtype(folder, read_json(folder / "config.json"), entries, dtype)
        for name, content in (notes or {}).items():
            write_json(folder / name, content)

    _build_folder(target, ranks, fill)


def export_boxes(
    snapshot: Snapshot,
    carried: Tensors,
    describe_model: Callable[[Path], None],
    target: Path,
    dtype: torch.dtype,
    ranks: Group,
    notes: Mapping[str, Any],
) -> None:
    """Writes what `to_hugging_face` would, from the ranks' memory and with no checkpoint in between."""
    scattered = ScatteredTensors(snapshot, dtype, ranks)
    is_adapter = any(".lora_" in name for name in scattered.tensors)
    prefix = PEFT_PREFIX if is_adapter else ""
    entries = _entries({prefix + name: stored for name, stored in (scattered.tensors | carried).items()}, dtype)
    shards = [list(entries)] if is_adapter else _fill_shards(entries, SHARD_BYTES)
    # Before any write, so that a full disk leaves no rank waiting for a transfer.
    scattered.collect({e.key.removeprefix(prefix): n % ranks.size for n, shard in enumerate(shards) for e in shard})

    def fill(folder: Path) -> None:
        if not is_adapter:
            _write_model(folder, entries, SHARD_BYTES, ranks)
        if ranks.index:
            return
        describe_model(folder)
        if is_adapter:
            write_tensors(folder / ADAPTER_FILES[0], entries)
        else:
            _record_dtype(folder, read_json(folder / "config.json"), entries, dtype)
        for name, content in notes.items():
            write_json(folder / name, content)

    _build_folder(target, ranks, fill)


def merge_adapter(model: Pretrained, target: Path, dtype: torch.dtype | None, shard_bytes: int) -> None:
    model = merged(model)
    entries = _entries(model.weights(), dtype)

    def fill(folder: Path) -> None:
        assert model.folder is not None
        _copy_small_files(model.folder.path, folder)
        (folder / ADAPTER_CONFIG).unlink(missing_ok=True)
        _record_dtype(folder, model.config, entries, dtype)
        _write_model(folder, entries, shard_bytes, Group())

    _build_folder(target, Group(), fill)


def from_hugging_face(source: Pretrained, target: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Writes a checkpoint of step 0 with the model's tensors, names and dtypes as they are."""
    source.weights()  # refuses a model that could not be trained
    assert source.folder is not None
    origin, stored = source.folder.path, source.folder.tensors()
    boxes = {piece_key(box): box for box in (Box.whole(name, tensor.shape) for name, tensor in stored.items())}
    entries = [Entry.copying(key, stored[box.name]) for key, box in boxes.items()]

    def fill(folder: Path) -> None:
        _copy_small_files(origin, folder)
        records = []
        for number, shard in enumerate(_fill_shards(entries, shard_bytes)):
            name = f"shard-{number:05}.safetensors"
            held = [(boxes[entry.key], entry.dtype) for entry in shard]
            records.append(ShardRecord(name, write_tensors(folder / name, shard), held))
        write_index(folder, 0, {}, records)

    _build_folder(target, Group(), fill)
