"""Reads and checks what a job is told about each of its teachers. No weight is read, and no server is asked."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from stillhouse.core.build.kind import RunKind, TeacherKind
from stillhouse.core.build.student import Student
from stillhouse.core.build.teacher_views import aligns
from stillhouse.core.checkpoint.fingerprint import digest_of
from stillhouse.core.checkpoint.hf.folders import Folder, find_folder
from stillhouse.core.checkpoint.hf.models import has_weights, open_model, random_model
from stillhouse.core.checkpoint.hf.pretrained import Pretrained, read_generation_config, stated_stop_ids
from stillhouse.core.checkpoint.hf.surgery import merged
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import Config, TeacherConfig
from stillhouse.core.config.teacher_rules import (
    DEFAULT_TOP_K,
    NATIVE_KEYS,
    SELF,
    SERVED_TOP_K,
    check_aligned,
    has_own_view,
    largest_top_k,
    map_teachers,
    refuse_keys,
    section_of,
    teachers_of,
)
from stillhouse.core.data.tokens.text_format import ChatStyle, TextFormat, vocabulary_digest
from stillhouse.core.data.tokens.tokenizer import check_same_vocabulary, load_tokenizer
from stillhouse.core.inference.served.client import Address
from stillhouse.core.model.families import FAMILIES
from stillhouse.core.model.families.common import Unsupported
from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.teacher.cache.manifest import Manifest, read_manifest
from stillhouse.core.teacher.hf_model import HFModel, open_hf_model
from stillhouse.core.teacher.view import View
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import read_json
from stillhouse.core.utils.logging import log

Engine = Literal["native", "transformers", "server"]


@dataclass(frozen=True)
class TeacherChatFormat:
    """How a teacher writes in the student's vocabulary, known from its own files or from a cache's manifest."""

    style: ChatStyle | None
    stop_ids: list[int]
    vocabularies: list[str]  # digests of the tokenizers that fit it; only a cache needs them


class TeacherDegrees(NamedTuple):
    tp: int
    ep: int


@dataclass(frozen=True)
class ServedFiles:
    """The small files of a model whose weights a server has. Its architecture may be unknown here."""

    name: str
    folder: Folder
    config: dict[str, Any]  # config.json; empty beside a tokenizer alone
    vocab: int
    stop_ids: list[int]

    def weights(self) -> Tensors:
        return {}


@dataclass(frozen=True)
class TeacherInputs:
    name: str  # under `teachers`; empty for the one under `teacher`
    config: Config  # the run's, as if it had this teacher alone, under `teacher`
    kind: TeacherKind
    chat_format: TeacherChatFormat
    model: Pretrained | HFModel | ServedFiles | None = None  # None when training from its cache
    manifest: Manifest | None = None  # when training from its cache
    tokenizer: Any = None
    is_aligned: bool = False  # it has another vocabulary, which is mapped onto the student's
    shares_student: bool = False  # it runs in the student's layers: as the base under LoRA, or as a moving average
    view: View | None = None  # None: it reads the student's tokens
    longest: int = 0  # the most tokens that it will read, as far as that is known before the run

    @property
    def settings(self) -> TeacherConfig:
        return self.config.teacher

    @property
    def role(self) -> str:
        """What the log calls it."""
        return f"teacher {self.name}".strip()

    @property
    def engine(self) -> Engine | None:
        if isinstance(self.model, Pretrained):
            return "native"
        if isinstance(self.model, HFModel):
            return "transformers"
        return None if self.model is None else "server"

    @property
    def native(self) -> Pretrained | None:
        return self.model if isinstance(self.model, Pretrained) else None

    @property
    def has_own_layers(self) -> bool:
        return self.native is not None and not self.shares_student

    @property
    def reader_digest(self) -> str | None:
        """Of an aligned teacher's own tokenizer and chat template. Any other reads in the student's."""
        if not self.is_aligned or self.tokenizer is None:
            return None
        return digest_of([vocabulary_digest(self.tokenizer), self.tokenizer.chat_template])

    @property
    def vocab(self) -> int:
        """The rows of its head."""
        if self.model is None:
            assert self.manifest is not None
            return self.manifest.teacher_rows
        return self.model.spec.vocab if isinstance(self.model, Pretrained) else self.model.vocab

    @property
    def may_give_states(self) -> bool:
        """A transformers model does only if its head turns out to be plain."""
        return self.engine in ("native", "transformers") and not self.is_aligned

    def rows(self, scored_rows: int) -> int:
        """The rows of its head that it scores, where the student scores `scored_rows`."""
        return self.vocab if self.is_aligned else scored_rows

    def top_k(self, scored_rows: int) -> int:
        return min(self.settings.top_k or 0, self.rows(scored_rows))


def with_stored_teacher(config: Config) -> Config:
    """`teacher.init: random` is for shapes. Where `teacher.path` has weights, they are what the name promises."""
    teacher = config.teacher
    if (
        teacher.path is None
        or teacher.init != "random"
        or not has_weights(teacher.path, teacher.revision, "teacher.path")
    ):
        return config
    log.warning(
        "teacher.init=random has no effect: %s holds trained weights, which are used. For a random teacher, give a "
        "named size or a folder with only a config.json",
        teacher.path,
    )
    return replace(config, teacher=replace(teacher, init="pretrained"))


def open_teacher(config: Config) -> Pretrained:
    teacher = config.teacher
    assert teacher.path is not None
    if teacher.init == "random":
        return random_model(teacher.path, teacher.revision, "teacher.path", {}, config.run.seed + 1, teacher.family)
    model = open_model(teacher.path, teacher.revision, "teacher.path", family=teacher.family)
    # Its head is read from the files again, to be cut as the student's is, so no adapter may be left on it.
    has_adapted_head = model.spec.replaced or model.spec.adapter_on(model.spec.names.head)
    return merged(model) if has_adapted_head else model


def teacher_degrees(config: Config, teacher: ModelSpec) -> TeacherDegrees:
    """The student's, unless `teacher.parallel` gives others."""
    given = config.teacher.parallel
    usual_ep = config.parallel.ep if teacher.experts else 1
    return TeacherDegrees(tp=given.tp or config.parallel.tp, ep=given.ep or usual_ep)


def address_of(settings: TeacherConfig, name: str) -> Address:
    assert settings.url is not None
    return Address.of_section(section_of(name), settings.url, settings.api_key_env)


def _tokenizer_of(folder: Folder | None, config: Config) -> Any:
    if folder is None:
        return None
    trusts_code = config.teacher.trust_remote_code or config.model.trust_remote_code
    if trusts_code:
        folder.download("*.py")
    return load_tokenizer(folder.path, trusts_code)


def _config_in(folder: Folder) -> dict[str, Any]:
    path = folder.path / "config.json"
    return read_json(path) if path.is_file() else {}


def _open_served(folder: Folder, tokenizer: Any) -> ServedFiles:
    config = _config_in(folder)
    text_config = config.get("text_config") or config
    vocab = text_config.get("vocab_size")
    if tokenizer is None and vocab is None:
        raise UserError(f"teacher.path: {folder.name} has neither a tokenizer nor a config.json. Give the served model")
    stop_ids = stated_stop_ids(read_generation_config(folder), text_config.get("eos_token_id"))
    if not stop_ids and tokenizer is not None and tokenizer.eos_token_id is not None:
        stop_ids = [tokenizer.eos_token_id]
    return ServedFiles(folder.name, folder, config, vocab or max(tokenizer.get_vocab().values()) + 1, stop_ids)


def family_we_lack(settings: TeacherConfig) -> str | None:
    """The teacher's `model_type`, if Stillhouse has no such family."""
    assert settings.path is not None
    if settings.path == SELF or settings.path in SIZES or settings.family is not None:
        return None
    family = _config_in(find_folder(settings.path, settings.revision, "teacher.path")).get("model_type")
    return None if family is None or family in FAMILIES else str(family)


def _open_native(config: Config) -> Pretrained:
    try:
        model = open_teacher(with_stored_teacher(config))
    except UserError as error:
        if isinstance(error.__context__, Unsupported):  # a variant of a family that we have
            raise UserError(f"{str(error).rstrip('.')}. teacher.engine=transformers may run it") from None
        raise
    if config.teacher.engine == "auto":
        log.info("teacher.engine=auto chose native for %s, a %s", model.name, model.spec.family)
    return model


def _open_local(config: Config) -> Pretrained | HFModel:
    settings = config.teacher
    if settings.engine == "transformers":
        return open_hf_model(settings)
    family = family_we_lack(settings)
    if family is None:
        return _open_native(config)
    if settings.engine == "native":
        raise UserError(
            f"teacher.engine=native cannot run {settings.path}: Stillhouse has no family {family}. "
            "Use auto, or set teacher.family"
        )
    refuse_keys(settings, NATIVE_KEYS, f"for {settings.path}: transformers runs a {family}, whole and as it is")
    log.info("teacher.engine=auto chose transformers for %s, since Stillhouse has no family %s", settings.path, family)
    return open_hf_model(settings)


def _open_self(name: str, config: Config, kind: TeacherKind, student: Student, fills_cache: bool) -> TeacherInputs:
    model = student.model
    settings = config.teacher
    shares_student = settings.ema is not None
    if model.base is not None and settings.ema is None:
        refuse_keys(settings, NATIVE_KEYS, "with teacher.path=self under LoRA: that is the student's own base")
        shares_student = model.spec.switches_to_base and not fills_cache
        model = model.base
        as_students = replace(settings, quantize=config.model.quantize, attention=config.model.attention)
        config = replace(config, teacher=as_students)
    digest = vocabulary_digest(student.tokenizer) if settings.cache else None
    chat_format = TeacherChatFormat(style=None, stop_ids=[], vocabularies=[digest] if digest else [])
    return TeacherInputs(
        name, config, kind, chat_format, model, tokenizer=student.tokenizer, shares_student=shares_student
    )


def open_teacher_inputs(
    name: str, config: Config, kind: TeacherKind, student: Student, fills_cache: bool
) -> TeacherInputs:
    """`config` has this teacher alone. Refuses another vocabulary, unless it is to be aligned."""
    settings = config.teacher
    if kind == "cache":
        manifest = read_cache(config)
        if manifest.is_aligned:
            check_aligned(config)
        chat_format = TeacherChatFormat(manifest.style, manifest.stop_ids, manifest.vocabularies)
        return TeacherInputs(name, config, kind, chat_format, manifest=manifest, is_aligned=manifest.is_aligned)
    assert settings.path is not None
    if settings.path == SELF:
        return _open_self(name, config, kind, student, fills_cache)

    model: Pretrained | HFModel | ServedFiles
    if settings.url is None:
        model = _open_local(config)
        tokenizer = _tokenizer_of(model.folder, config)
    else:
        folder = find_folder(settings.path, settings.revision, "teacher.path")
        tokenizer = _tokenizer_of(folder, config)
        model = _open_served(folder, tokenizer)

    is_aligned = aligns(settings, student.tokenizer, tokenizer)
    fitting = [student.tokenizer] if is_aligned else [tokenizer, student.tokenizer]
    digests = map(vocabulary_digest, fitting if settings.cache else [])
    vocabularies = list(dict.fromkeys(digest for digest in digests if digest))
    if is_aligned:
        check_aligned(config)
        chat_format = TeacherChatFormat(style=None, stop_ids=[], vocabularies=vocabularies)
    else:
        if model.folder is not None:
            check_same_vocabulary(student.tokenizer, tokenizer)
        chat_format = TeacherChatFormat(ChatStyle.of(tokenizer), model.stop_ids, vocabularies)
    return TeacherInputs(name, config, kind, chat_format, model, tokenizer=tokenizer, is_aligned=is_aligned)


def cache_folder(config: Config) -> Path:
    assert config.teacher.cache is not None
    return Path(config.teacher.cache).expanduser()


def usual_top_k(settings: TeacherConfig) -> int:
    return DEFAULT_TOP_K if settings.url is None else SERVED_TOP_K


def _as_cached(config: Config) -> TeacherConfig:
    settings = config.teacher
    if settings.cache is None:
        return settings
    manifest = read_manifest(cache_folder(config))
    if manifest is None:
        return replace(settings, top_k=settings.top_k or usual_top_k(settings))
    if settings.path is None and not has_own_view(settings):
        view: dict[str, Any] = manifest.view or {}
        settings = replace(settings, **view)
    return replace(settings, top_k=settings.top_k or manifest.top_k)


def with_cached_top_k(config: Config) -> Config:
    """Where `teacher.top_k` is not set, an existing cache's own holds. So does its view, where only it is named."""
    return map_teachers(config, _as_cached)


def read_cache(config: Config) -> Manifest:
    manifest = read_manifest(cache_folder(config))
    if manifest is None:
        raise UserError(
            f"teacher.cache: {config.teacher.cache} holds no cache. Run `stillhouse cache` with this config first"
        )
    manifest.check_teacher_name(config)
    return manifest


def warn_about_sparsity(config: Config, kind: RunKind) -> None:
    loss = config.loss
    top_k = largest_top_k(config)
    rollout = config.rollout
    if loss.divergence == "reverse_kl" and top_k:
        reaches_every_token = rollout.temperature and not rollout.top_k and rollout.top_p == 1
        if not kind.has_rollouts:
            log.warning(
                "Sparse reverse KL on fixed data is biased: what the student puts outside the teacher's top %d is "
                "scored as one lump. A live teacher with teacher.top_k=0 gives the exact loss",
                top_k,
            )
        elif loss.tail != "bucket" or not reaches_every_token:
            log.warning("Sparse reverse KL is biased unless loss.tail is bucket and the sampler can reach every token")
    drops_entries = any(teacher.cache is not None and teacher.min_prob for teacher in teachers_of(config).values())
    if loss.tail == "renormalize" and drops_entries:
        log.warning("loss.tail=renormalize sees only the cached entries above teacher.min_prob, often far fewer than k")


def warn_about_stop_tokens(student: Pretrained, teacher: TeacherChatFormat, text_format: TextFormat) -> None:
    if not teacher.stop_ids or not student.stop_ids or set(student.stop_ids) & set(teacher.stop_ids):
        return
    is_taught = text_format.end_of_turn_id in teacher.stop_ids
    log.warning(
        "The student stops on token id %s and the teacher on %s%s",
        " or ".join(map(str, student.stop_ids)),
        " or ".join(map(str, teacher.stop_ids)),
        "; the export stops on both" if is_taught else ", so it may not learn to stop",
    )
