"""Reads and checks what a job is told about its teacher, live or cached."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse.core.checkpoint.merging import merged
from stillhouse.core.checkpoint.models import open_model, random_model
from stillhouse.core.checkpoint.pretrained import Pretrained
from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import DEFAULT_TOP_K
from stillhouse.core.data.tokenizer import (
    ChatStyle,
    TextFormat,
    check_same_vocabulary,
    vocabulary_digest,
)
from stillhouse.core.errors import UserError
from stillhouse.core.logs import log
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.teacher.manifest import Manifest, read_manifest
from stillhouse.core.training.student import tokenizer_in


@dataclass(frozen=True)
class TeacherVoice:
    """How a teacher writes, known from its own files or from a cache's manifest."""

    style: ChatStyle | None
    stop_ids: list[int]
    vocabularies: list[str]


def live_voice(config: Config, teacher: Pretrained, student_tokenizer: Any) -> TeacherVoice:
    tokenizer = tokenizer_in(teacher.folder, config)
    if teacher.folder is not None:
        check_same_vocabulary(student_tokenizer, tokenizer)
    digests = map(vocabulary_digest, (tokenizer, student_tokenizer) if config.teacher.cache else ())
    return TeacherVoice(ChatStyle.of(tokenizer), teacher.stop_ids, list(dict.fromkeys(filter(None, digests))))


def read_cache(config: Config, filling: bool) -> Manifest | None:
    """Also settles `teacher.top_k`. Returns the manifest only if training will read the cache."""
    if config.teacher.cache is None:
        return None
    manifest = read_manifest(Path(config.teacher.cache).expanduser())
    config.teacher.top_k = config.teacher.top_k or (manifest.top_k if manifest else DEFAULT_TOP_K)
    if filling:
        return None
    if manifest is None:
        raise UserError(
            f"teacher.cache: {config.teacher.cache} holds no cache. Run `stillhouse cache` with this config first"
        )
    manifest.check_teacher_name(config)
    return manifest


def warn_about_sparsity(config: Config) -> None:
    loss, teacher = config.loss, config.teacher
    rollout, sparse_reverse = config.rollout, loss.divergence == "reverse_kl" and teacher.top_k
    if sparse_reverse and rollout.mode != "none":
        if loss.tail != "bucket" or not rollout.temperature or rollout.top_k or rollout.top_p < 1:
            log.warning("Sparse reverse KL is biased unless loss.tail is bucket and the sampler can reach every token")
    elif sparse_reverse:
        log.warning(
            "Sparse reverse KL on fixed data is biased: what the student puts outside the teacher's top %d is "
            "scored as one lump. A live teacher with teacher.top_k=0 gives the exact loss",
            teacher.top_k,
        )
    if loss.tail == "renormalize" and teacher.cache is not None and teacher.min_prob:
        log.warning("loss.tail=renormalize sees only the cached entries above teacher.min_prob, often far fewer than k")


def open_teacher(config: Config) -> Pretrained:
    teacher = config.teacher
    assert teacher.path is not None
    if teacher.init == "random":
        return random_model(teacher.path, teacher.revision, "teacher.path", {}, config.run.seed + 1)
    model = open_model(teacher.path, teacher.revision, "teacher.path")
    # Its head is read from the files again, to be cut as the student's is.
    return merged(model) if model.spec.replaced or model.spec.adapter_on(model.spec.names.head) else model


def teacher_degrees(config: Config, teacher: ModelSpec) -> tuple[int, int]:
    """Its tp and ep."""
    own, usual = config.teacher.parallel, config.parallel
    return own.tp or usual.tp, own.ep or (usual.ep if teacher.experts else 1)


def warn_about_stop_tokens(student: Pretrained, voice: TeacherVoice | None, form: TextFormat) -> None:
    if voice and voice.stop_ids and student.stop_ids and not set(student.stop_ids) & set(voice.stop_ids):
        taught = form.end_of_turn_id in voice.stop_ids
        remedy = "; the export stops on both" if taught else ", so it may not learn to stop"
        stops = (" or ".join(map(str, ids)) for ids in (student.stop_ids, voice.stop_ids))
        log.warning("The student stops on token id %s and the teacher on %s%s", *stops, remedy)
