"""`stillhouse convert`: from a checkpoint to a Hugging Face folder, and back."""

from pathlib import Path

from stillhouse.core.checkpoint.hf.convert import (
    dequantize_model,
    merge_adapter,
    small_files,
    split_into_shards,
    to_hugging_face,
)
from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.checkpoint.hf.pretrained import read_pretrained
from stillhouse.core.checkpoint.index import is_checkpoint, newest_in, open_checkpoint, whole_boxes, write_checkpoint
from stillhouse.core.run.migration import missing_export_files
from stillhouse.core.utils.device import DTYPES
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import ALONE


def _empty_folder(target: Path) -> Path:
    """Returns the absolute path of `target`, which must be new or empty."""
    folder = target.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{target} exists and is not empty. Choose another DST")
    return folder


def convert_to_hf(
    source: str,
    target: Path,
    shard_bytes: int,
    precision: str | None,
    merge: bool,
    family: str | None = None,
    dequantize: bool = False,
) -> None:
    """Exports a checkpoint, or a run's newest. Without `precision`, the weights keep their stored dtype."""
    folder = _empty_folder(target)
    source_path = newest_in(Path(source).expanduser())
    files = missing_export_files(source_path)
    dtype = DTYPES[precision] if precision else None
    if merge:
        model = open_model(str(source_path), None, "SRC", family=family)
        if not model.spec.adapters:
            raise UserError(f"{source} is not an adapter, so there is nothing to merge. Leave out --merge")
        merge_adapter(model, folder, dtype, shard_bytes, files)
    elif is_checkpoint(source_path):
        checkpoint = open_checkpoint(source_path)
        if dequantize and not checkpoint.is_int4:
            raise UserError(f"{source} was not trained with model.quantize_aware. Leave out --dequantize")
        checkpoint.verify(checkpoint.model_files)
        to_hugging_face(checkpoint, folder, dtype, shard_bytes, extra_files=files, family=family, dequantize=dequantize)
    elif dequantize:
        model = read_pretrained(find_folder(source, None, "SRC"), family)
        if not model.is_quantized:
            raise UserError(f"{source} has no quantized weights, so llama.cpp's converter takes it as it is")
        dequantize_model(model, folder, dtype, shard_bytes)
    else:
        raise UserError(f"{source} is not a Stillhouse checkpoint. Give a run's folder, or its checkpoints/step-N")
    log.info("Wrote %s", target)


def convert_from_hf(source: str, target: Path, shard_bytes: int, family: str | None = None) -> None:
    """Imports a hub id or a model's folder as a checkpoint of step 0, with its tensors and their names as they are."""
    folder = _empty_folder(target)
    original = find_folder(source, None, "SRC")
    read_pretrained(original, family).weights()  # refuses a model that could not be trained
    groups = split_into_shards(original.tensors(), shard_bytes)
    shards = {f"shard-{number:05}.safetensors": whole_boxes(tensors) for number, tensors in enumerate(groups)}
    write_checkpoint(folder, 0, {}, shards, small_files(original.path), ALONE)
    log.info("Wrote %s", target)
