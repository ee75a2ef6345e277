"""The kinds of teacher. `_choose_kind` is the one place that chooses among them.

To add a kind:

1. Write what scores. A `SequenceScorer` is enough for any model that one rank can ask by itself: it takes token
   sequences and returns their top-k, and `teacher/served.py` is an example. Otherwise subclass `BaseTeacher`.
2. Subclass `DataParallelInputs` for the first, or `TeacherInputs` for the second.
3. Return it from `_choose_kind`.

With a `SequenceScorer`, every layout, `stillhouse cache`, actors, own prompts and other tokenizers then work.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import Any, ClassVar

import torch

from stillhouse.core.build import checks
from stillhouse.core.build.kind import TeacherKind, teacher_kind
from stillhouse.core.build.student import Student
from stillhouse.core.build.teacher import TeacherContext, TeacherInputs, cache_folder, teacher_degrees
from stillhouse.core.build.teacher_views import aligns
from stillhouse.core.checkpoint.fingerprint import remembered
from stillhouse.core.checkpoint.hf.folders import Folder, find_folder, is_on_this_machine
from stillhouse.core.checkpoint.hf.merging import merged
from stillhouse.core.checkpoint.hf.models import has_weights, open_model, random_model
from stillhouse.core.checkpoint.hf.pretrained import Pretrained, load_weights, read_generation_config, stated_stop_ids
from stillhouse.core.checkpoint.hf.quantizers import quantizes_activations, stated_quantization
from stillhouse.core.checkpoint.hf.surgery import with_vision
from stillhouse.core.checkpoint.starting_adapter import StartingAdapter
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import Config, TeacherConfig
from stillhouse.core.config.teacher_rules import (
    NATIVE_KEYS,
    SELF,
    check_aligned,
    refuse_keys,
    section_of,
    teacher_configs,
)
from stillhouse.core.data.tokens.store import store_root
from stillhouse.core.data.tokens.text_format import ChatStyle
from stillhouse.core.data.tokens.tokenizer import check_same_vocabulary, load_tokenizer
from stillhouse.core.inference.served.client import Address
from stillhouse.core.model.families import FAMILIES
from stillhouse.core.model.families.common import Unsupported
from stillhouse.core.model.families.named_sizes import SIZES
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import Transformer, shard_weights
from stillhouse.core.monitoring.console import show_model
from stillhouse.core.planning.workload import PlannedTeacher
from stillhouse.core.teacher.average import MovingAverage
from stillhouse.core.teacher.cache.manifest import SERVERS_PRECISION, Manifest, fingerprint_weights, read_manifest
from stillhouse.core.teacher.cache.reading import CachedTeacher, open_shards
from stillhouse.core.teacher.data_parallel import DataParallelScorer, ModelFiles, ScoreOptions, SequenceScorer
from stillhouse.core.teacher.hf_model import HFModel, HFScorer, open_hf_model
from stillhouse.core.teacher.interface import BaseTeacher
from stillhouse.core.teacher.live import ScoreColumns
from stillhouse.core.teacher.native import NativeTeacher
from stillhouse.core.teacher.new_tokens import find_new_tokens
from stillhouse.core.teacher.reader import ViewReader
from stillhouse.core.teacher.served import connect
from stillhouse.core.utils.errors import UserError, on_every_rank
from stillhouse.core.utils.files import read_json
from stillhouse.core.utils.logging import log, silenced
from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group


def _columns(teacher: TeacherInputs, context: TeacherContext, hidden: int) -> ScoreColumns:
    top_k = teacher.top_k(context.scored_rows)
    metrics = teacher.view.metric_names if teacher.view else ()
    return ScoreColumns(top_k, context.scores_labels, hidden, context.dtype, context.mesh.device, metrics)


def _reader(teacher: TeacherInputs, max_length: int | None) -> ViewReader:
    new_tokens = teacher.new_tokens if teacher.reads_new_tokens else {}
    return ViewReader(teacher.view, f"The {teacher.role}", max_length, new_tokens)


def _with_plain_head(model: Pretrained) -> Pretrained:
    """A teacher's head is read from the files again, to be cut as the student's is, so no adapter may be left on it."""
    has_adapted_head = model.spec.replaced or model.spec.head_width > model.spec.hidden
    return merged(model) if has_adapted_head else model


class NativeInputs(TeacherInputs):
    """A model of one of Stillhouse's families, in layers of its own."""

    model: Pretrained
    has_local_weights = True

    @staticmethod
    def open_model(config: Config) -> Pretrained:
        settings = config.teacher
        assert settings.path is not None
        where = (settings.path, settings.revision, "teacher.path")
        try:
            if settings.init == "random" and not has_weights(*where):
                return random_model(*where, {}, config.run.seed + 1, settings.family)
            model = open_model(*where, family=settings.family)
        except UserError as error:
            if isinstance(error.__context__, Unsupported):  # a variant of a family that we have
                raise UserError(f"{str(error).rstrip('.')}. teacher.engine=transformers may run it") from None
            raise
        if settings.init == "random":
            log.warning(
                "teacher.init=random has no effect: %s holds trained weights, which are used. For a random teacher, "
                "give a named size or a folder with only a config.json",
                settings.path,
            )
        return _with_plain_head(model)

    def check_data(self, student: Pretrained, longest: int, has_images: bool) -> None:
        if has_images:
            checks.check_teacher_sees_images(student, self.model)
        checks.check_length(self.model, longest)

    def load(self, context: TeacherContext) -> BaseTeacher:
        settings = self.settings
        mesh = context.mesh
        degrees = teacher_degrees(self.config, self.model.spec)
        if degrees != (mesh.tp.size, mesh.ep.size):
            mesh = mesh.regrouped(degrees.tp, degrees.ep, self.config.parallel.sequence_parallel)
        options = {**context.model_options, "scored_rows": self.rows(context.scored_rows)}
        quantized = bool(settings.quantize)
        model = Transformer(
            self.model.spec, mesh, context.dtype, quantized=quantized, attention=settings.attention, **options
        )
        shard_weights(model, settings.parallel.zero)
        show_model(self.role, self.model.name, model)
        load_weights(model, context.weights)
        head = self._head(model, context) if context.needs_head else None
        return self._running(model, head, context)

    @staticmethod
    def _head(model: Transformer, context: TeacherContext) -> Callable[[], VocabShard]:
        """Returns the model's own head if that is cut as the student's is, or else reads another copy."""
        mesh = context.mesh
        # A sharded teacher's head is whole only in its own passes, and the loss needs it in the student's.
        if not mesh.is_last_stage or (model.mesh.tp.size == mesh.tp.size and model.sharded is None):
            return model.vocab
        rows = mesh.tp.share(model.scored_rows)
        weight = torch.empty(len(rows), model.spec.hidden, dtype=model.dtype, device=mesh.device)
        context.weights[model.spec.head_name].read_into(weight, (rows.start, 0))
        head = VocabShard(weight, rows.start, model.scored_rows, mesh.tp.handle, model.spec.logit_softcap)
        return lambda: head

    def _running(
        self, model: Transformer, head: Callable[[], VocabShard] | None, context: TeacherContext, **options: Any
    ) -> NativeTeacher:
        spec = model.spec
        max_length = spec.max_positions if spec.names.positions else None  # a learned table has no more rows
        return NativeTeacher(
            mesh=model.mesh,
            reader=_reader(self, max_length),
            columns=_columns(self, context, spec.head_width),
            head=head,
            student_batcher=context.student_batcher,
            model=model,
            batcher=context.build_batcher(model, context.micro_batch_tokens),
            temperature=self.config.loss.temperature,
            **options,
        )


class StartingAdapterInputs(NativeInputs):
    """`teacher.path: self` under LoRA: the student's layers, with the adapter that they started with."""

    shares_student = True

    def load(self, context: TeacherContext) -> BaseTeacher:
        student = context.student
        assert student is not None
        adapter = StartingAdapter.load(student, context.weights)
        log.info(
            "%s: the student %s", self.role, "with its starting adapter" if adapter.applies else "without its adapters"
        )
        return self._running(student, student.vocab, context, starting_adapter=adapter)


class EMAInputs(NativeInputs):
    """`teacher.ema`: a moving average of the student."""

    shares_student = True

    def load(self, context: TeacherContext) -> BaseTeacher:
        if not context.trains:  # there are no buffers in which the average could take the weights' place
            model = context.build_student()
            load_weights(model, context.weights)
            return self._running(model, model.vocab, context)
        student = context.student
        decay = self.settings.ema
        assert student is not None and decay is not None

        def copied_head() -> VocabShard:
            head = student.vocab()
            return replace(head, weight=head.weight.clone())

        log.info("%s: a moving average of the student, with decay %g", self.role, decay)
        return self._running(student, copied_head, context, average=MovingAverage(decay, self.name))


class DataParallelInputs(TeacherInputs):
    """A teacher that each rank of the last pipeline stage asks by itself. A subclass writes `load_scorer`."""

    key: ClassVar[str]  # the setting that chooses this kind, for messages
    length_fix: ClassVar[str] = "Lower model.max_seq_len"

    @staticmethod
    def open_model(config: Config) -> ModelFiles:
        """Reads the vocabulary's size and the stop tokens from `config.json`, or else from the tokenizer."""
        folder, stated = _stated_config(config.teacher)
        text_config = stated.get("text_config") or stated
        vocab = text_config.get("vocab_size")
        stop_ids = stated_stop_ids(read_generation_config(folder), text_config.get("eos_token_id"))
        tokenizer: Any = None if vocab and stop_ids else _tokenizer_of(folder, config)
        if tokenizer is None and vocab is None:
            raise UserError(
                f"teacher.path: {folder.name} has neither a tokenizer nor a config.json. Give the served model"
            )
        if not stop_ids and tokenizer is not None and tokenizer.eos_token_id is not None:
            stop_ids = [tokenizer.eos_token_id]
        return ModelFiles(folder, stated, vocab or max(tokenizer.get_vocab().values()) + 1, stop_ids)

    def check_data(self, student: Pretrained, longest: int, has_images: bool) -> None:
        if has_images:
            raise UserError(f"The data has images, and {self.key} takes only text")

    @abstractmethod
    def load_scorer(self, options: ScoreOptions, context: TeacherContext) -> SequenceScorer:
        """Returns this rank's scorer. The other ranks are told of a `UserError`."""

    def _checked_scorer(self, context: TeacherContext) -> SequenceScorer:
        rows = context.scored_rows
        options = ScoreOptions(self.top_k(rows), self.config.loss.temperature, self.rows(rows))
        scorer = self.load_scorer(options, context)
        path = self.settings.path
        if scorer.max_length is not None and self.longest > scorer.max_length:
            raise UserError(
                f"Samples reach {self.longest:,} tokens, but {path} reads at most {scorer.max_length:,}. "
                f"{self.length_fix}"
            )
        if not self.settings.top_k and scorer.head is None:
            raise UserError(f"The exact loss needs a plain head, and that of {path} is not. Set teacher.top_k")
        if context.term_takes_logits and scorer.head is None:
            raise UserError(
                f"loss.terms: teacher_logits needs a plain head, and that of {path} is not. "
                "Take teacher_topk and teacher_ids instead"
            )
        return scorer

    def load(self, context: TeacherContext) -> BaseTeacher:
        mesh = context.mesh
        scorer = on_every_rank(mesh.host, lambda: self._checked_scorer(context) if mesh.is_last_stage else None)
        plain_head = scorer.head if scorer and context.needs_head else None
        hidden = gather_objects(plain_head.weight.shape[1] if plain_head else 0, mesh.host)[-1]  # from the last stage

        def head() -> VocabShard:
            assert plain_head is not None
            rows = mesh.tp.share(context.scored_rows)
            weight = plain_head.weight[rows.start : rows.stop]
            return VocabShard(weight, rows.start, context.scored_rows, mesh.tp.handle, plain_head.softcap)

        return DataParallelScorer(
            mesh=replace(mesh, dp=mesh.stage, cp=Group(), tp=Group(), ep=Group()),
            reader=_reader(self, scorer.max_length if scorer else None),
            columns=_columns(self, context, hidden),
            head=head if hidden else None,
            student_batcher=context.student_batcher,
            scorer=scorer,
        )


class HFInputs(DataParallelInputs):
    """A model of any architecture, which transformers runs."""

    model: HFModel
    key = "teacher.engine=transformers"
    has_local_weights = True

    @staticmethod
    def open_model(config: Config) -> HFModel:
        settings = config.teacher
        path = settings.path
        if settings.engine != "transformers" and _needs_quantized_activations(settings):
            log.info("teacher.engine=auto chose transformers for %s, since it quantizes its activations", path)
        elif settings.engine != "transformers":
            family = _lacking_family(settings)
            if settings.engine == "native":
                raise UserError(
                    f"teacher.engine=native cannot run {path}: Stillhouse has no family {family}. "
                    "Use auto, or set teacher.family"
                )
            refuse_keys(settings, NATIVE_KEYS, f"for {path}: transformers runs a {family}, whole and as it is")
            log.info("teacher.engine=auto chose transformers for %s, since Stillhouse has no family %s", path, family)
        return open_hf_model(settings)

    def unplanned_elements(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.weights().values())

    def check_data(self, student: Pretrained, longest: int, has_images: bool) -> None:
        super().check_data(student, longest, has_images)
        model = self.model
        if model.max_length is not None and longest > model.max_length:
            log.warning("Samples reach %d tokens, but %s was made for %d", longest, model.name, model.max_length)

    def load_scorer(self, options: ScoreOptions, context: TeacherContext) -> SequenceScorer:
        tokens = context.micro_batch_tokens if self.config.data.packing else 0
        return HFScorer(self.model, options, context.mesh.device, context.dtype, tokens)


class ServedInputs(DataParallelInputs):
    """A model behind a vLLM server."""

    key = "teacher.url"
    length_fix = "Raise the server's --max-model-len, or lower model.max_seq_len"

    def load_scorer(self, options: ScoreOptions, context: TeacherContext) -> SequenceScorer:
        settings = self.settings
        assert settings.url is not None and settings.path is not None
        address = Address.of_section(section_of(self.name), settings.url, settings.api_key_env)
        return connect(address, settings.path, options, self.tokenizer, self.vocab)

    def load(self, context: TeacherContext) -> BaseTeacher:
        teacher = super().load(context)
        log.info("%s: %s, on the server at %s", self.role, self.settings.path, self.settings.url)
        return teacher


class CachedInputs(TeacherInputs):
    """Scores that `stillhouse cache` has stored."""

    manifest: Manifest

    def load(self, context: TeacherContext) -> BaseTeacher:
        manifest = self.manifest
        data = context.data
        assert context.student_batcher is not None
        folder = cache_folder(self.config)
        shards = open_shards(folder, manifest, dict(data.datasets), partial(data.samples, self), context.mesh)
        log.info("%s: the top %d of %s, from %s", self.role, manifest.top_k, manifest.teacher_names[0], folder)
        return CachedTeacher(shards, manifest, context.student_batcher)


def _tokenizer_of(folder: Folder | None, config: Config) -> Any:
    if folder is None:
        return None
    trusts_code = config.teacher.trust_remote_code or config.model.trust_remote_code
    if trusts_code:
        folder.download("*.py")
    return load_tokenizer(folder.path, trusts_code)


def _stated_config(settings: TeacherConfig) -> tuple[Folder, dict[str, Any]]:
    """Returns the teacher's folder, and the content of its `config.json` if it has one."""
    assert settings.path is not None
    folder = find_folder(settings.path, settings.revision, "teacher.path")
    path = folder.path / "config.json"
    return folder, read_json(path) if path.is_file() else {}


def _lacking_family(settings: TeacherConfig) -> str | None:
    """Returns the teacher's `model_type`, if Stillhouse has no such family."""
    if settings.path in SIZES or settings.family is not None:
        return None
    family = _stated_config(settings)[1].get("model_type")
    return None if family is None or family in FAMILIES else str(family)


def _needs_quantized_activations(settings: TeacherConfig) -> bool:
    """Returns whether only transformers gives the teacher's logits, and no key asks for Stillhouse's layers anyway."""
    plain = TeacherConfig()
    if settings.path in SIZES or any(
        attrgetter(key)(settings) != attrgetter(key)(plain) for key in ("engine", *NATIVE_KEYS)
    ):
        return False
    return quantizes_activations(stated_quantization(_stated_config(settings)[1]))


def _choose_kind(settings: TeacherConfig, student: ModelSpec) -> type[NativeInputs] | type[DataParallelInputs]:
    """Returns the class of a teacher that is not read from its cache."""
    if settings.url is not None:
        return ServedInputs
    if settings.ema is not None:
        return EMAInputs
    if settings.path == SELF:  # `stillhouse cache` has no student whose layers it could share
        return StartingAdapterInputs if student.adapters and settings.cache is None else NativeInputs
    if settings.engine == "transformers" or _lacking_family(settings) or _needs_quantized_activations(settings):
        return HFInputs
    return NativeInputs


def _check_cached_teacher(manifest: Manifest, name: str, config: Config, student: Student) -> None:
    """Refuses a cache whose teacher has changed since, if that is on this machine. Nothing is downloaded for it."""
    settings = config.teacher
    if settings.path is None or settings.url is not None or manifest.precision == SERVERS_PRECISION:
        return
    source = config.model if settings.path == SELF else settings
    if source.init == "random" or not is_on_this_machine(str(source.path), source.revision):
        return
    try:
        with silenced():
            teacher = open_teacher_inputs(name, config, "live", student)
            assert teacher.model is not None
            stored = teacher.model.stored()
            # A teacher that scored images did so with its optional encoder.
            models = [teacher.model, *([with_vision(teacher.native)] if teacher.native else [])]
            candidates = [(model.config, model.weights()) for model in models]
    except UserError as error:
        log.info("The teacher cannot be read, so the cache is trusted: %s", error)
        return

    def fingerprint(model_config: dict[str, Any], weights: Tensors) -> str:
        compute = partial(fingerprint_weights, model_config, weights, Group())
        return remembered(store_root(config.data), stored, [model_config, sorted(weights)], compute)

    manifest.check_teacher(config, starmap(fingerprint, candidates), teacher.reader_digest)


def _open_cache(name: str, config: Config, student: Student) -> CachedInputs:
    manifest = read_manifest(cache_folder(config))
    if manifest is None:
        raise UserError(
            f"teacher.cache: {config.teacher.cache} holds no cache. Run `stillhouse cache` with this config first"
        )
    manifest.check_teacher_name(config)
    _check_cached_teacher(manifest, name, config, student)
    is_aligned = manifest.is_aligned and config.teacher.align is not None
    if is_aligned:
        check_aligned(config)
    cached = CachedInputs(name, config, "cache", manifest.teacher_rows, manifest=manifest)
    cached = replace(cached, is_aligned=is_aligned, reads_new_tokens=manifest.is_aligned and not is_aligned)
    return replace(cached, chat_style=manifest.style, stop_ids=manifest.stop_ids)


def open_teacher_inputs(name: str, config: Config, kind: TeacherKind, student: Student) -> TeacherInputs:
    """Reads the small files of the one teacher in `config`. It refuses another vocabulary, unless that is aligned."""
    settings = config.teacher
    if kind == "cache":
        return _open_cache(name, config, student)
    make = _choose_kind(settings, student.model.spec)
    if settings.path == SELF:
        own = student.model
        if own.base is not None and settings.ema is None:
            refuse_keys(settings, NATIVE_KEYS, "with teacher.path=self under LoRA: that is the student's own base")
            if not own.has_stored_adapter:
                own = own.base
            elif make is NativeInputs:
                own = _with_plain_head(own)
            as_students = replace(settings, quantize=config.model.quantize, attention=config.model.attention)
            config = replace(config, teacher=as_students)
        return make(name, config, kind, own.spec.vocab, own, tokenizer=student.tokenizer)

    model = make.open_model(config)
    if isinstance(model, Pretrained) and settings.engine == "auto":
        log.info("teacher.engine=auto chose native for %s, a %s", model.name, model.spec.family)
    vocab = model.spec.vocab if isinstance(model, Pretrained) else model.vocab
    tokenizer = _tokenizer_of(model.folder, config)
    teacher = make(name, config, kind, vocab, model, tokenizer=tokenizer)
    if aligns(settings, config.data, student.tokenizer, tokenizer):
        check_aligned(config)
        return replace(teacher, is_aligned=True)
    new_tokens = find_new_tokens(student.tokenizer, tokenizer)
    if model.folder is not None:
        check_same_vocabulary(student.tokenizer, tokenizer, new_tokens)
    return replace(teacher, chat_style=ChatStyle.of(tokenizer), stop_ids=model.stop_ids, new_tokens=new_tokens)


def plan_teachers(config: Config, student: ModelSpec) -> list[PlannedTeacher]:
    """Describes the teachers for `stillhouse plan`, which needs no tokenizer, cache or server."""
    planned = []
    for name, alone in teacher_configs(config).items():
        settings = alone.teacher
        make = _choose_kind(settings, student) if teacher_kind(settings, config, "train") == "live" else None
        if make is HFInputs:
            log.warning(
                "The plan leaves out the memory and the time of %s, which transformers runs. "
                "Take its memory off --memory",
                section_of(name),
            )
        if make is None or not issubclass(make, NativeInputs):
            planned.append(PlannedTeacher(name, settings, None))
        elif settings.path == SELF:  # under LoRA it never has a layout of its own
            planned.append(PlannedTeacher(name, settings, student, make.shares_student or bool(student.adapters)))
        else:
            planned.append(PlannedTeacher(name, settings, make.open_model(alone).spec))
    return planned
