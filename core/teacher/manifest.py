"""What a cache was made from, and the checks that keep other settings from using it."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.checkpoint.index import CARRIED, read_sealed, write_sealed
from stillhouse.core.checkpoint.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import Config
from stillhouse.core.data.tokenizer import ChatStyle
from stillhouse.core.errors import UserError
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Group

MANIFEST_NAME = "manifest.json"
FORMAT = "stillhouse-teacher-cache"
VERSION = 1
# Config entries that say how a model was saved or samples, and nothing about its logits.
INCIDENTAL_KEYS = {"transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache"}


@dataclass(frozen=True)
class Manifest:
    teacher_names: list[str]  # every path or hub id under which these weights have been seen
    weights_fingerprint: str
    teacher_rows: int
    stop_ids: list[int]
    chat_style: dict[str, Any] | None
    vocabularies: list[str]  # digests of the teacher's tokenizer, and of the student's that was checked against it
    vocab_rows: int  # the rows that the scores are normalized over
    temperature: float
    top_k: int
    min_prob: float
    precision: str
    quantize: str | None = None

    @property
    def identity(self) -> bytes:
        """Stamped on each shard, so that one copied in from another cache is noticed."""
        settings = self.weights_fingerprint, self.vocab_rows, self.temperature, self.top_k, self.min_prob
        return hashlib.sha256(json.dumps(settings).encode()).digest()[:16]

    @property
    def style(self) -> ChatStyle | None:
        return None if self.chat_style is None else ChatStyle(**self.chat_style)

    def write(self, folder: Path) -> None:
        write_sealed(folder / MANIFEST_NAME, {"format": FORMAT, "version": VERSION, **asdict(self)})

    def check(self, config: Config, student_rows: int, vocabulary: str | None) -> None:
        """Refuses settings under which the stored scores would be wrong."""
        teacher, cache = config.teacher, config.teacher.cache
        compared = {
            "loss.temperature": (self.temperature, config.loss.temperature),
            "teacher.top_k": (self.top_k, teacher.top_k or self.top_k),
            "teacher.min_prob": (self.min_prob, teacher.min_prob),
        }
        for key, (stored, wanted) in compared.items():
            if stored != wanted:
                raise UserError(
                    f"{cache} was scored with {key}={stored}, not {wanted}. Set that, or use another teacher.cache"
                )
        if vocabulary is not None and self.vocabularies and vocabulary not in self.vocabularies:
            raise UserError(
                f"{cache} was scored for another tokenizer: the vocabulary differs. Use another teacher.cache"
            )
        if min(student_rows, self.teacher_rows) != self.vocab_rows:
            raise UserError(
                f"{cache} was scored over {self.vocab_rows} vocabulary rows, but this student and the teacher share "
                f"{min(student_rows, self.teacher_rows)}. Use another teacher.cache"
            )

    def check_teacher_name(self, config: Config) -> None:
        """Training never opens the teacher, so its name is all that can be compared."""
        names = teacher_names(config)
        if config.teacher.path is not None and not set(names) & set(self.teacher_names):
            raise UserError(
                f"{config.teacher.cache} was scored by the teacher {self.teacher_names[0]}, not {names[0]}. "
                "If those are the same weights, `stillhouse cache` will confirm it; or set teacher.path=null"
            )


def teacher_names(config: Config) -> list[str]:
    """The teacher as it was given, and as an absolute path, which may be how the cache knows it."""
    path, revision = config.teacher.path or "", config.teacher.revision
    local = Path(path).expanduser()
    if local.is_dir():
        return [str(local.resolve())]
    return [f"{path}@{revision}"] if revision else [path, str(local.resolve())]


def read_manifest(folder: Path) -> Manifest | None:
    if not (folder / MANIFEST_NAME).exists():
        return None
    content = read_sealed(folder / MANIFEST_NAME, FORMAT, VERSION)
    return Manifest(**{key: value for key, value in content.items() if key not in ("format", "version")})


def fingerprint_weights(teacher: Pretrained, weights: Tensors, ranks: Group) -> str:
    """SHA-256 of the config and of every value as fp32, whatever the files' layout. Ranks share the reading."""
    own = {}
    for name in sorted(name for name in weights if not name.startswith(CARRIED))[ranks.index :: ranks.size]:
        digest = hashlib.sha256()
        for block in weights[name].blocks(torch.float32):
            digest.update(block.numpy().data)
        own[name] = digest.hexdigest()
    digests = {name: digest for part in gather_objects(own, ranks) for name, digest in part.items()}
    config = {key: value for key, value in teacher.config.items() if key not in INCIDENTAL_KEYS}
    return hashlib.sha256(json.dumps([config, digests], sort_keys=True).encode()).hexdigest()
