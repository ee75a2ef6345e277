"""Reads and checks all that a job is given, short of the weights' values. Needs no other rank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.checkpoint.pretrained import Pretrained, find_folder, find_pretrained
from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import DEFAULT_TOP_K, resolve, unused_settings
from stillhouse.core.data.dataset import Dataset, load_datasets
from stillhouse.core.data.tokenizer import (
    ChatStyle,
    TextFormat,
    check_same_vocabulary,
    choose_format,
    load_tokenizer,
    vocabulary_digest,
)
from stillhouse.core.device import DTYPES, select_device, select_precision
from stillhouse.core.errors import UserError
from stillhouse.core.files import write_json
from stillhouse.core.logs import log
from stillhouse.core.model.layout import check_layout, split_layers
from stillhouse.core.teacher.manifest import Manifest, read_manifest
from stillhouse.parallel.mesh import launched_world_size


@dataclass(frozen=True)
class TeacherVoice:
    """How a teacher writes, known from its own files or from a cache's manifest."""

    style: ChatStyle | None
    stop_ids: list[int]
    vocabularies: list[str]


@dataclass(frozen=True)
class Inputs:
    config: Config  # resolved
    device: torch.device
    student: Pretrained
    teacher: Pretrained | None  # None without a teacher, and when training from its cache
    manifest: Manifest | None  # when training from a cache
    teacher_voice: TeacherVoice | None
    stages: list[range]  # the student's layers, by pipeline chunk
    scored_rows: int
    text_format: TextFormat
    datasets: dict[str, Dataset]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.run.precision]

    def describe_model(self, folder: Path) -> None:
        """Writes the student's config and tokenizer, set to stop where training taught it to."""
        student, tokenizer, end = self.student, self.text_format.tokenizer, self.text_format.end_of_turn_id
        config, generation = dict(student.config), dict(student.generation_config)
        if end is not None and end not in student.stop_ids:
            # The old stop token still ends plain text.
            generation["eos_token_id"] = [end, *student.stop_ids]
            generation.pop("_from_model_config", None)
            if end == tokenizer.eos_token_id:
                config["eos_token_id"] = end
        write_json(folder / "config.json", config)
        if generation:
            write_json(folder / "generation_config.json", generation)
        if tokenizer is not None:
            try:
                tokenizer.save_pretrained(folder)
            except Exception as error:  # the tokenizers library reports a full disk as a plain exception
                raise OSError(str(error)) from error


def _tokenizer(config: Config, name: str, revision: str | None, key: str) -> Any:
    trusted = config.model.trust_remote_code
    return load_tokenizer(find_folder(name, revision, key, with_code=trusted), trusted)


def _student_tokenizer(config: Config) -> Any:
    model = config.model
    if model.tokenizer is None:
        return _tokenizer(config, model.path, model.revision, "model.path")
    if (tokenizer := _tokenizer(config, model.tokenizer, None, "model.tokenizer")) is None:
        raise UserError(f"model.tokenizer: {model.tokenizer} holds no tokenizer")
    return tokenizer


def _live_voice(config: Config, teacher: Pretrained, student_tokenizer: Any) -> TeacherVoice:
    tokenizer = _tokenizer(config, teacher.name, config.teacher.revision, "teacher.path")
    check_same_vocabulary(student_tokenizer, tokenizer)
    digests = map(vocabulary_digest, (tokenizer, student_tokenizer) if config.teacher.cache else ())
    return TeacherVoice(ChatStyle.of(tokenizer), teacher.stop_ids, list(dict.fromkeys(filter(None, digests))))


def _read_cache(config: Config, filling: bool) -> Manifest | None:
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


def _warn_about_sparsity(config: Config) -> None:
    loss, teacher = config.loss, config.teacher
    if loss.divergence == "reverse_kl" and teacher.top_k:
        log.warning(
            "Sparse reverse KL on fixed data is biased: what the student puts outside the teacher's top %d is "
            "scored as one lump. A live teacher with teacher.top_k=0 gives the exact loss",
            teacher.top_k,
        )
    if loss.tail == "renormalize" and teacher.cache is not None and teacher.min_prob:
        log.warning("loss.tail=renormalize sees only the cached entries above teacher.min_prob, often far fewer than k")


def _check_layouts(config: Config, student: Pretrained, teacher: Pretrained | None) -> None:
    parallel, world, own_tp = config.parallel, launched_world_size(), config.teacher.parallel.tp
    specs = {"model": student.spec} | ({"teacher": teacher.spec} if teacher and own_tp is None else {})
    check_layout(world, parallel.tp, parallel.pp, parallel.virtual_stages, specs)
    if teacher and own_tp is not None:
        check_layout(world, own_tp, parallel.pp, 1, {"teacher": teacher.spec}, "teacher.parallel.tp")


def _listed(ids: list[int]) -> str:
    return " or ".join(map(str, ids))


def _check_lengths(model: Pretrained, datasets: dict[str, Dataset]) -> None:
    longest, limit = max(int(dataset.lengths.max()) for dataset in datasets.values()), model.spec.max_positions
    if longest > limit and model.spec.rope is None:
        raise UserError(
            f"A sample has {longest} tokens, but {model.name} has {limit} positions. Set model.max_seq_len={limit}"
        )
    if longest > limit:
        log.warning("A sample has %d tokens, but %s was made for %d", longest, model.name, limit)


def read_inputs(config: Config, splits: list[str], filling_cache: bool = False) -> Inputs:
    """Of `splits`, those that the config provides are loaded."""
    for sentence in unused_settings(config):
        log.warning("%s", sentence)
    config = resolve(config)
    run, parallel = config.run, config.parallel
    if all(getattr(config.data, split) is None for split in splits) and not config.data.val_fraction:
        raise UserError(f"There is no data for this command. Set {' or '.join(f'data.{split}' for split in splits)}")
    device = select_device(run.device)
    run.device, run.precision = device.type, select_precision(run.precision, device)
    if run.export_dtype == "auto":
        run.export_dtype = run.precision

    student, manifest = (
        find_pretrained(config.model.path, config.model.revision, "model.path"),
        _read_cache(config, filling_cache),
    )
    _warn_about_sparsity(config)
    teacher = None
    if config.teacher.path is not None and manifest is None:
        teacher = find_pretrained(config.teacher.path, config.teacher.revision, "teacher.path")
    _check_layouts(config, student, teacher)
    chunks = parallel.pp * parallel.virtual_stages
    stages = split_layers(student.spec, chunks, parallel.first_stage_layers, parallel.last_stage_layers)

    tokenizer, rows, voice = _student_tokenizer(config), student.spec.vocab, None
    if manifest is not None:
        manifest.check(config, rows, vocabulary_digest(tokenizer))
        rows, voice = manifest.vocab_rows, TeacherVoice(manifest.style, manifest.stop_ids, manifest.vocabularies)
    elif teacher is not None:
        rows, voice = min(rows, teacher.spec.vocab), _live_voice(config, teacher, tokenizer)
    form = choose_format(tokenizer, voice.style if voice else None, config.data)
    if voice and voice.stop_ids and student.stop_ids and not set(student.stop_ids) & set(voice.stop_ids):
        remedy = (
            "; the export will stop on both"
            if form.end_of_turn_id in voice.stop_ids
            else ", so it may not learn to stop"
        )
        stops = _listed(student.stop_ids), _listed(voice.stop_ids)
        log.warning("The student stops on token id %s and the teacher on %s%s", *stops, remedy)

    datasets = load_datasets(config, splits, form, rows)
    for model in filter(None, (student, teacher)):
        _check_lengths(model, datasets)
    return Inputs(config, device, student, teacher, manifest, voice, stages, rows, form, datasets)
