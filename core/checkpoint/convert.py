"""Streams tensors between Stillhouse checkpoints and Hugging Face folders."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from stillhouse.core.checkpoint.index import INDEX_NAME, Checkpoint, ShardRecord, piece_key, write_index
from stillhouse.core.checkpoint.pretrained import SMALL_FILES, WEIGHT_FILES, Pretrained
from stillhouse.core.checkpoint.tensors import Entry, write_tensors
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


def to_hugging_face(
    checkpoint: Checkpoint,
    target: Path,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    ranks: Group = Group(),  # noqa: B008
) -> None:
    """Writes the weights as `dtype`, or as they are stored. The output shards are dealt out among `ranks`."""
    entries = [Entry.copying(name, stored, dtype) for name, stored in checkpoint.weights.items()]
    shards = _fill_shards(entries, shard_bytes)
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    names = names if len(shards) > 1 else ["model.safetensors"]

    def describe(folder: Path) -> None:
        for name in checkpoint.files:
            if not name.endswith(".safetensors"):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(checkpoint.folder / name, folder / name)
        if dtype is not None or checkpoint.step > 0:  # training keeps fp32 weights, whatever the config said
            config = read_json(folder / "config.json")
            widest = max((entry.dtype for entry in entries), key=lambda kind: (kind.is_floating_point, kind.itemsize))
            keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
            write_json(folder / "config.json", config | dict.fromkeys(keys, str(widest).removeprefix("torch.")))
        if len(shards) > 1:
            places = {entry.key: name for name, shard in zip(names, shards, strict=True) for entry in shard}
            size = sum(entry.nbytes for entry in entries)
            write_json(
                folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places}
            )

    def fill(folder: Path) -> None:
        for number in range(ranks.index, len(shards), ranks.size):
            write_tensors(folder / names[number], shards[number])
            flush_to_disk(folder / names[number])
        if ranks.index == 0:
            describe(folder)

    _build_folder(target, ranks, fill)


def from_hugging_face(source: Pretrained, target: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Writes a checkpoint of step 0 with the model's tensors, names and dtypes as they are."""
    source.weights()  # refuses a model that could not be trained
    stored = source.stored_tensors()
    boxes = {piece_key(box): box for box in (Box.whole(name, tensor.shape) for name, tensor in stored.items())}
    entries = [Entry.copying(key, stored[box.name]) for key, box in boxes.items()]

    def fill(folder: Path) -> None:
        for pattern in (*SMALL_FILES, "*.py", "additional_chat_templates/*.jinja"):
            for path in source.folder.glob(pattern):
                if path.name not in (*WEIGHT_FILES, INDEX_NAME):
                    copy = folder / path.relative_to(source.folder)
                    copy.parent.mkdir(exist_ok=True)
                    shutil.copyfile(path, copy)
        records = []
        for number, shard in enumerate(_fill_shards(entries, shard_bytes)):
            name = f"shard-{number:05}.safetensors"
            held = [(boxes[entry.key], entry.dtype) for entry in shard]
            records.append(ShardRecord(name, write_tensors(folder / name, shard), held))
        write_index(folder, 0, {}, records)

    _build_folder(target, Group(), fill)
