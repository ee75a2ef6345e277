"""Reads a GGUF file through transformers, as a plain folder with the same values."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock

from stillhouse.core.checkpoint.hf.folders import downloading
from stillhouse.core.utils.errors import UserError, first_line, import_extra, on_every_rank
from stillhouse.core.utils.files import writing
from stillhouse.core.utils.logging import log
from stillhouse.core.utils.names import is_hub_id
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not Path(name).expanduser().is_dir()


def find_gguf(name: str, key: str) -> Path:
    """Returns the file that a path or `ORG/REPO/FILE.gguf` names. `key` is the argument that gave it, for messages."""
    from huggingface_hub import hf_hub_download

    path = Path(name).expanduser()
    if path.is_file():
        return path
    parts = name.split("/", 2)
    if len(parts) < 3 or not is_hub_id(repository := "/".join(parts[:2])) or Path(parts[0]).is_dir():
        raise UserError(f"{key}: there is no file {name}. Give a path, or ORG/REPO/FILE.gguf for a file on the Hub")
    with downloading(name, key):
        return Path(hf_hub_download(repository, parts[2]))


def _unpack(file: Path, target: Path) -> None:
    import_extra("gguf", "gguf", "A GGUF file")
    import_extra("accelerate", "accelerate", "A GGUF file")
    import transformers

    log.info("Unpacking %s", file)
    where = {"pretrained_model_name_or_path": file.parent, "gguf_file": file.name}
    # Left to itself, a newer transformers would keep the blocks, and download kernels for them.
    newer = getattr(transformers, "GgufConfig", None)
    plain = {"quantization_config": newer(dequantize=True)} if newer else {}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(**where)
        # Only fp32 holds each code times its fp16 scale exactly.
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            **where, **plain, dtype=torch.float32, output_loading_info=True
        )
    except Exception as error:  # the reader raises whatever its parsing runs into
        raise UserError(f"transformers cannot read {file} as a GGUF model: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"transformers finds no {missing[0]} in {file}. If the model is in several files, merge them")
    with writing(target):
        tokenizer.save_pretrained(target)
        model.save_pretrained(target)


@contextmanager
def unpacked_gguf(file: Path, ranks: Group) -> Iterator[Path]:
    """Yields a temporary folder with the model in fp32. One rank of each machine writes it. All must call this."""
    root = Path(tempfile.gettempdir()) / f"stillhouse-{gather_objects(uuid.uuid4().hex, ranks)[0]}"
    folder = root / "model"

    def unpack_once() -> None:
        with writing(root):
            root.mkdir(mode=0o700, exist_ok=True)
        with FileLock(root / "lock"):
            if not folder.exists():
                _unpack(file, folder)

    try:
        on_every_rank(ranks, unpack_once)
        yield folder
    finally:
        shutil.rmtree(root, ignore_errors=True)
