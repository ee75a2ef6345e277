"""Reads and checks all that a job is given, short of the weights' values. Needs no other rank."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stillhouse.core.checkpoint.adapters import ADAPTER_CONFIG
from stillhouse.core.checkpoint.folders import Folder, find_folder
from stillhouse.core.checkpoint.models import open_model, open_student
from stillhouse.core.checkpoint.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import DEFAULT_TOP_K, generates, resolve, unused_settings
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
from stillhouse.core.rollout.answering import Answerer
from stillhouse.core.rollout.choosing import Choice
from stillhouse.core.rollout.sampler import Sampling
from stillhouse.core.teacher.manifest import Manifest, read_manifest
from stillhouse.core.training.generation import Scoring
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
    runs_teacher: bool
    manifest: Manifest | None  # when training from a cache
    teacher_voice: TeacherVoice | None
    layers: list[range]  # the student's, by pipeline chunk
    scored_rows: int
    answerer: Answerer
    scoring: Scoring
    datasets: dict[str, Dataset]

    @property
    def text_format(self) -> TextFormat:
        return self.answerer.form

    def generates_on(self, split: str) -> bool:
        return generates(self.config) and split in self.config.eval.splits

    def teacher_weights(self) -> Tensors | None:
        return self.teacher.weights() if self.teacher and self.runs_teacher else None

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
        if student.adapter_config is None:
            write_json(folder / "config.json", config)
        else:
            write_json(folder / ADAPTER_CONFIG, student.adapter_config)
        if generation:
            write_json(folder / "generation_config.json", generation)
        if tokenizer is not None:
            try:
                tokenizer.save_pretrained(folder)
            except Exception as error:  # the tokenizers library reports a full disk as a plain exception
                raise OSError(str(error)) from error


def _tokenizer(config: Config, folder: Folder) -> Any:
    if config.model.trust_remote_code:
        folder.download("*.py")
    return load_tokenizer(folder.path, config.model.trust_remote_code)


def _student_tokenizer(config: Config, student: Pretrained) -> Any:
    if (name := config.model.tokenizer) is None:
        return _tokenizer(config, student.folder)
    if (tokenizer := _tokenizer(config, find_folder(name, None, "model.tokenizer"))) is None:
        raise UserError(f"model.tokenizer: {name} holds no tokenizer")
    return tokenizer


def _live_voice(config: Config, teacher: Pretrained, student_tokenizer: Any) -> TeacherVoice:
    tokenizer = _tokenizer(config, teacher.folder)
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


def _check_layouts(config: Config, student: Pretrained, teacher: Pretrained | None) -> None:
    parallel, world, own_tp = config.parallel, launched_world_size(), config.teacher.parallel.tp
    specs = {"model": student.spec} | ({"teacher": teacher.spec} if teacher and own_tp is None else {})
    check_layout(world, parallel.tp, parallel.pp, parallel.virtual_stages, specs)
    if teacher and own_tp is not None:
        check_layout(world, own_tp, parallel.pp, 1, {"teacher": teacher.spec}, "teacher.parallel.tp")


def _listed(ids: list[int]) -> str:
    return " or ".join(map(str, ids))


def check_length(model: Pretrained, longest: int) -> None:
    limit = model.spec.max_positions
    if longest > limit and model.spec.rope is None:
        raise UserError(
            f"Samples reach {longest} tokens, but {model.name} has {limit} positions. Set model.max_seq_len={limit}"
        )
    if longest > limit:
        log.warning("Samples reach %d tokens, but %s was made for %d", longest, model.name, limit)


def _answerer(config: Config, form: TextFormat, stop_ids: list[int]) -> Answerer:
    rollout, known = config.rollout, form.tokenizer.get_vocab() if form.tokenizer and config.rollout.stop_tokens else {}
    stops = {*stop_ids, form.eos_id, form.end_of_turn_id}
    for token in rollout.stop_tokens:
        spelled = [token] if type(token) is int else [known[token]] if str(token) in known else []
        if not spelled and form.tokenizer is not None:
            spelled = form.tokenizer.encode(str(token), add_special_tokens=False)
        if len(spelled) != 1:
            raise UserError(f"rollout.stop_tokens: {token!r} is not one token. Give a token's id or its text")
        stops.add(spelled[0])
    sampling = Sampling(
        Choice(rollout.temperature, rollout.top_p, rollout.top_k),
        frozenset(stop for stop in stops if stop is not None),
        rollout.max_batch,
        rollout.cache_gib * 2**30,
        config.train.micro_batch_tokens or config.model.max_seq_len,
    )
    return Answerer(form, sampling, rollout.max_new_tokens, config.model.max_seq_len)


def _check_data(inputs: Inputs, role: str) -> None:
    config, rollouts = inputs.config, inputs.config.rollout.mode != "none"
    longest = max((int(dataset.lengths.max()) for dataset in inputs.datasets.values()), default=0)
    for split, dataset in inputs.datasets.items():
        if inputs.generates_on(split) or (split == "train" and (rollouts or role == "generate")):
            new_tokens = (split != "train" and config.eval.max_new_tokens) or config.rollout.max_new_tokens
            longest = max(longest, min(config.model.max_seq_len, int(dataset.prompt_lengths.max()) + new_tokens))
            if dataset.prompt_lengths.min() >= config.model.max_seq_len:
                raise UserError(f"Every prompt of data.{split} fills model.max_seq_len. Raise it")
            inputs.scoring.check_fit(split, dataset, inputs.answerer, split != "train" or role == "generate")
        elif split != "train" and not dataset.target_counts.any():
            raise UserError(f"data.{split} has prompts but no answers, so nothing can be measured. Set eval.metrics")
        if split == "train" and config.loss.gold_ce_weight and not dataset.target_counts.any():
            raise UserError("loss.gold_ce_weight needs rows with an answer, and data.train has only prompts")
    for model in filter(None, (inputs.student, inputs.teacher)):
        check_length(model, longest)


def read_inputs(config: Config, splits: list[str], role: str = "train") -> Inputs:
    """`role` is the command's name. Of `splits`, those that the config provides are loaded."""
    for sentence in unused_settings(config) if role != "generate" else ():
        log.warning("%s", sentence)
    config = resolve(config)
    run, parallel = config.run, config.parallel
    if splits and all(getattr(config.data, split) is None for split in splits) and not config.data.val_fraction:
        raise UserError(f"There is no data for this command. Set {' or '.join(f'data.{split}' for split in splits)}")
    device = select_device(run.device)
    run.device, run.precision = device.type, select_precision(run.precision, device)
    if run.export_dtype == "auto":
        run.export_dtype = run.precision

    student, manifest, teacher = open_student(config), _read_cache(config, role == "cache"), None
    if not config.eval.adapters and not student.spec.adapters:
        raise UserError("eval.adapters=false needs a model with an adapter. Set model.lora.path")
    _warn_about_sparsity(config)
    if config.teacher.path is not None and manifest is None:
        teacher = open_model(config.teacher.path, config.teacher.revision, "teacher.path")
    # With actors, they run a sparse teacher and the learner runs an exact one.
    other_side = "train" if config.teacher.top_k else "actor"
    runs_teacher = teacher is not None and not (config.rollout.mode == "async" and role == other_side)
    _check_layouts(config, student, teacher if runs_teacher else None)
    chunks = parallel.pp * parallel.virtual_stages
    layers = split_layers(student.spec, chunks, parallel.first_stage_layers, parallel.last_stage_layers)

    tokenizer, rows, voice = _student_tokenizer(config, student), student.spec.vocab, None
    if manifest is not None:
        manifest.check(config, rows, vocabulary_digest(tokenizer))
        rows, voice = manifest.vocab_rows, TeacherVoice(manifest.style, manifest.stop_ids, manifest.vocabularies)
    elif teacher is not None:
        rows, voice = min(rows, teacher.spec.vocab), _live_voice(config, teacher, tokenizer)
    form = choose_format(tokenizer, voice.style if voice else None, config.data)
    if voice and voice.stop_ids and student.stop_ids and not set(student.stop_ids) & set(voice.stop_ids):
        remedy = (
            "; the export stops on both" if form.end_of_turn_id in voice.stop_ids else ", so it may not learn to stop"
        )
        stops = _listed(student.stop_ids), _listed(voice.stop_ids)
        log.warning("The student stops on token id %s and the teacher on %s%s", *stops, remedy)

    answerer, scoring = (
        _answerer(config, form, student.stop_ids + (voice.stop_ids if voice else [])),
        Scoring.of(config),
    )
    datasets = load_datasets(config, splits, form, rows, config.rollout.mode != "none" or role == "generate")
    inputs = Inputs(
        config, device, student, teacher, runs_teacher, manifest, voice, layers, rows, answerer, scoring, datasets
    )
    _check_data(inputs, role)
    return inputs
