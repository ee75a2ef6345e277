"""Writes Hugging Face folders from checkpoints, from memory and from merged adapters, and checkpoints from them.

Tensors are streamed a block at a time, so a conversion never holds a whole model.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.checkpoint.hf.card import CARD_FILE, merged_card, model_card
from stillhouse.core.checkpoint.hf.folders import SMALL_FILES, WEIGHT_FILES
from stillhouse.core.checkpoint.hf.fused_experts import with_published_stacks
from stillhouse.core.checkpoint.hf.gathering import ScatteredTensors, Snapshot
from stillhouse.core.checkpoint.hf.peft_format import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX, with_both_names
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.hf.surgery import merged
from stillhouse.core.checkpoint.hf.tokenizer_files import portable_settings
from stillhouse.core.checkpoint.index import (
    CARRIED,
    INDEX_NAME,
    Checkpoint,
    SavedBox,
    ShardFile,
    is_checkpoint,
    open_checkpoint,
    piece_key,
    write_index,
)
from stillhouse.core.checkpoint.tensor_files import PendingTensor, write_tensors
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.loading import load_saved_config
from stillhouse.core.data.tokens.images import PROCESSOR_FILES
from stillhouse.core.data.tokens.tokenizer_loading import SETTINGS_FILE
from stillhouse.core.model.families import read_spec
from stillhouse.core.model.spec import ModelSpec, is_selection_bias
from stillhouse.core.utils.errors import UserError, on_every_rank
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
from stillhouse.parallel.groups import Group

SHARD_BYTES = 5 * 10**9
ONE_PROCESS = Group()
COPIED_FILES = (*SMALL_FILES, CARD_FILE, "tokenizer.model.v*", "*.py", "additional_chat_templates/*.jinja")
DTYPE_KEYS = ["dtype", "torch_dtype"]

FilePlan = dict[str, list[PendingTensor]]  # the tensors that each weight file will hold, by the file's name


def _split_into_shards(tensors: Sequence[PendingTensor], shard_bytes: int) -> list[list[PendingTensor]]:
    """Consecutive groups of at most `shard_bytes`. A larger tensor gets a shard to itself."""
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
    """The weights as an export holds them: cast to `dtype`, but for carried tensors and selection biases."""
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


def _plan_adapter_file(weights: Tensors, dtype: torch.dtype | None) -> FilePlan:
    renamed = {PEFT_PREFIX + name: stored for name, stored in weights.items()}
    return {ADAPTER_WEIGHTS: _pending_weights(renamed, dtype)}


def _file_writers(plan: FilePlan, ranks: Group) -> dict[str, int]:
    """The index of the rank that writes each file. The ranks take turns."""
    return {file_name: number % ranks.size for number, file_name in enumerate(plan)}


def _write_weight_files(folder: Path, plan: FilePlan, ranks: Group) -> None:
    """Each rank writes its share of the files. If there are several, the first rank adds transformers' index."""
    for file_name, writer in _file_writers(plan, ranks).items():
        if writer == ranks.index:
            write_tensors(folder / file_name, plan[file_name])
            flush_to_disk(folder / file_name)  # the first rank cannot flush what another node wrote

    if len(plan) > 1 and ranks.index == 0:
        total_size = sum(tensor.nbytes for tensors in plan.values() for tensor in tensors)
        weight_map = {tensor.key: file_name for file_name, tensors in plan.items() for tensor in tensors}
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)


def _copy_small_files(source: Path, folder: Path, only: Sequence[str] = COPIED_FILES) -> None:
    """Copies the config, the tokenizer, the card and the model's own code, but no index of weights."""
    for pattern in only:
        for path in source.glob(pattern):
            if path.name in (*WEIGHT_FILES, INDEX_NAME):
                continue
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _bring_up_to_date(folder: Path, checkpoint: Checkpoint) -> None:
    """A trained checkpoint that has no card is an earlier release's, with a tokenizer that transformers 5 saved."""
    if not checkpoint.state or CARD_FILE in checkpoint.files:
        return
    settings_path = folder / SETTINGS_FILE
    if settings_path.is_file():
        settings_path.write_bytes(portable_settings(settings_path.read_bytes()))
    adapter_base = None
    if ADAPTER_CONFIG in checkpoint.files:
        adapter_base = read_json(folder / ADAPTER_CONFIG)["base_model_name_or_path"]
    with suppress(UserError):  # the checkpoint may have left its run's folder, and then nothing is known of the run
        config = load_saved_config(checkpoint.folder.resolve().parent.parent / "config.yaml")
        write_text(folder / CARD_FILE, model_card(config, adapter_base))


def _widest_dtype(plan: FilePlan) -> torch.dtype:
    dtypes = (tensor.dtype for tensors in plan.values() for tensor in tensors if not is_selection_bias(tensor.key))
    return max(dtypes, key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))


def _write_config(folder: Path, config: dict[str, Any], dtype: torch.dtype) -> None:
    """Writes `config` as `config.json`, stating `dtype` at its top and in the configs of its parts."""
    # Older transformers releases call the key `torch_dtype`. The config keeps whichever names it has, or gets both.
    dtype_keys = [key for key in DTYPE_KEYS if key in config] or DTYPE_KEYS
    dtype_name = str(dtype).removeprefix("torch.")
    dtype_entries = dict.fromkeys(dtype_keys, dtype_name)
    config = config | dtype_entries
    for part in ("text_config", "vision_config"):
        if config.get(part):
            stale_keys = [key for key in DTYPE_KEYS if key in config[part]]
            config[part] = config[part] | dtype_entries | dict.fromkeys(stale_keys, dtype_name)
    write_json(folder / "config.json", config)


def _write_notes(folder: Path, notes: Mapping[str, Any]) -> None:
    for file_name, content in notes.items():
        write_json(folder / file_name, content)


def _build_folder(target: Path, ranks: Group, fill: Callable[[Path], None]) -> None:
    """Has every rank `fill` a hidden folder, and then renames it. So `target` appears whole or not at all."""
    hidden = partial_path(target)

    def prepare() -> None:
        if ranks.index == 0:
            shutil.rmtree(hidden, ignore_errors=True)
            hidden.mkdir(parents=True)

    def finish() -> None:
        if ranks.index == 0:
            publish(target)

    def run_phase(phase: Callable[[], None]) -> None:
        with writing(target):
            phase()

    try:
        # The ranks meet after each phase, and one rank's failure stops them all.
        on_every_rank(ranks, lambda: run_phase(prepare))
        on_every_rank(ranks, lambda: run_phase(lambda: fill(hidden)))
        on_every_rank(ranks, lambda: run_phase(finish))
    finally:
        if ranks.index == 0:
            shutil.rmtree(hidden, ignore_errors=True)


def to_hugging_face(
    checkpoint: Checkpoint,
    target: Path,
    dtype: torch.dtype | None = None,
    shard_bytes: int = SHARD_BYTES,
    ranks: Group = ONE_PROCESS,
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Exports a checkpoint's model or adapter, as `dtype` or as it is stored. `notes` are more JSON files, by name."""
    is_adapter = ADAPTER_CONFIG in checkpoint.files
    was_trained = bool(checkpoint.state)  # a model that was only imported keeps its tensors and its config as they are
    if is_adapter:
        peft_config = read_json(checkpoint.folder / ADAPTER_CONFIG)
        plan = _plan_adapter_file(with_both_names(checkpoint.weights, peft_config), dtype)
    elif was_trained:
        config_path = checkpoint.folder / "config.json"
        spec = read_spec(read_json(config_path), str(config_path))
        plan = _plan_model_files(with_published_stacks(checkpoint.weights, spec), dtype, shard_bytes)
    else:
        plan = _plan_model_files(checkpoint.weights, dtype, shard_bytes)
    # Training keeps fp32 weights, whatever the config said.
    restates_dtype = not is_adapter and (dtype is not None or was_trained)

    def fill(folder: Path) -> None:
        _write_weight_files(folder, plan, ranks)
        if ranks.index != 0:
            return
        _copy_small_files(checkpoint.folder, folder)
        _bring_up_to_date(folder, checkpoint)
        if restates_dtype:
            _write_config(folder, read_json(folder / "config.json"), dtype or _widest_dtype(plan))
        _write_notes(folder, notes or {})

    _build_folder(target, ranks, fill)


def export_snapshot(
    snapshot: Snapshot,
    target: Path,
    *,
    spec: ModelSpec,
    carried: Tensors,
    describe_model: Callable[[Path], None],
    dtype: torch.dtype,
    ranks: Group,
    notes: Mapping[str, Any],
) -> None:
    """Exports what `to_hugging_face` would, from the ranks' host memory and with no checkpoint in between."""
    scattered = ScatteredTensors(snapshot, ranks)
    weights = scattered.tensors | carried
    is_adapter = any(".lora_" in name for name in scattered.tensors)
    if is_adapter:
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

    def fill(folder: Path) -> None:
        _write_weight_files(folder, plan, ranks)
        if ranks.index != 0:
            return
        describe_model(folder)
        if is_adapter:
            named = with_both_names(weights, read_json(folder / ADAPTER_CONFIG))
            _write_weight_files(folder, _plan_adapter_file(named, dtype), ONE_PROCESS)
        else:
            _write_config(folder, read_json(folder / "config.json"), dtype)
        _write_notes(folder, notes)

    _build_folder(target, ranks, fill)


def merge_adapter(model: Pretrained, target: Path, dtype: torch.dtype | None, shard_bytes: int) -> None:
    """Exports the plain model that results from adding `model`'s adapter to its base."""
    plain = merged(model)
    plan = _plan_model_files(with_published_stacks(plain.weights(), plain.spec), dtype, shard_bytes)

    def fill(folder: Path) -> None:
        assert plain.folder is not None and model.base is not None and model.base.folder is not None
        _copy_small_files(model.base.folder.path, folder, only=("*.py", "generation_config.json", *PROCESSOR_FILES))
        _copy_small_files(plain.folder.path, folder)
        if is_checkpoint(plain.folder.path):
            _bring_up_to_date(folder, open_checkpoint(plain.folder.path))
        # An adapter without a tokenizer goes by its base's folder, whose card is about another model.
        has_adapter_card = (folder / ADAPTER_CONFIG).is_file() and (folder / CARD_FILE).is_file()
        adapter_card = read_text(folder / CARD_FILE) if has_adapter_card else ""
        write_text(folder / CARD_FILE, merged_card(adapter_card, model.name, model.base.name))
        (folder / ADAPTER_CONFIG).unlink(missing_ok=True)
        _write_config(folder, plain.config, dtype or _widest_dtype(plan))
        _write_weight_files(folder, plan, ONE_PROCESS)

    _build_folder(target, ONE_PROCESS, fill)


def export_model(model: Pretrained, target: Path, ranks: Group, card: str, notes: Mapping[str, Any]) -> None:
    """Exports a model whose config and lazy weights were derived from its folder's. Each tensor keeps its dtype."""
    plan = _plan_model_files(with_published_stacks(model.weights(), model.spec), None, SHARD_BYTES)

    def fill(folder: Path) -> None:
        _write_weight_files(folder, plan, ranks)
        if ranks.index != 0:
            return
        assert model.folder is not None
        if model.base is not None and model.base.folder is not None:
            _copy_small_files(model.base.folder.path, folder, only=("*.py", "generation_config.json", *PROCESSOR_FILES))
        _copy_small_files(model.folder.path, folder)
        (folder / ADAPTER_CONFIG).unlink(missing_ok=True)
        write_json(folder / "config.json", model.config)
        write_text(folder / CARD_FILE, card)
        _write_notes(folder, notes)

    _build_folder(target, ranks, fill)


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

    def fill(folder: Path) -> None:
        _copy_small_files(source_path, folder)
        shard_files = []
        for number, shard in enumerate(_split_into_shards(tensors, shard_bytes)):
            file_name = f"shard-{number:05}.safetensors"
            digest = write_tensors(folder / file_name, shard)
            shard_files.append(ShardFile(file_name, digest, boxes=[boxes_by_key[tensor.key] for tensor in shard]))
        write_index(folder, step=0, state={}, shards=shard_files)

    _build_folder(target, ONE_PROCESS, fill)
