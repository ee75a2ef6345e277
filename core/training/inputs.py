"""Reads and checks all that a job is given, short of the weights' values. Needs no other rank."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from stillhouse.core.checkpoint.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.effects import unused_settings
from stillhouse.core.config.schema import Config
from stillhouse.core.config.validation import generates, resolve
from stillhouse.core.data.dataset import Dataset, load_datasets
from stillhouse.core.data.images import ImageReader
from stillhouse.core.data.tokenizer import (
    TextFormat,
    choose_format,
    vocabulary_digest,
)
from stillhouse.core.device import DTYPES, select_device, select_precision
from stillhouse.core.errors import UserError
from stillhouse.core.inference.sampler import Sampling
from stillhouse.core.logs import log
from stillhouse.core.model.attention_choice import choose_path
from stillhouse.core.model.layout import check_layout, split_layers
from stillhouse.core.model.quantize import import_quantizer
from stillhouse.core.rollout.answering import Answerer
from stillhouse.core.teacher.manifest import Manifest
from stillhouse.core.training.generation import Scoring
from stillhouse.core.training.student import describe_student, open_student
from stillhouse.core.training.teacher_inputs import (
    TeacherVoice,
    live_voice,
    open_teacher,
    read_cache,
    teacher_degrees,
    warn_about_sparsity,
    warn_about_stop_tokens,
)
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.parallel.mesh import launched_world_size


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
        describe_student(self.student, self.text_format, folder)


def _check_layouts(config: Config, student: Pretrained, teacher: Pretrained | None) -> None:
    parallel, world, own = config.parallel, launched_world_size(), config.teacher.parallel
    shares_layout = teacher is not None and own.tp is None and own.ep is None
    specs = {"model": student.spec} | ({"teacher": teacher.spec} if teacher and shares_layout else {})
    check_layout(world, parallel.tp, parallel.pp, parallel.ep, parallel.virtual_stages, specs)
    quantized = {"model": (config.model.quantize, parallel.tp)}
    if teacher is not None:
        tp, ep = teacher_degrees(config, teacher.spec)
        check_layout(world, tp, parallel.pp, ep, 1, {"teacher": teacher.spec}, "teacher.parallel")
        quantized["teacher"] = config.teacher.quantize, tp
    for section, (kind, tp) in quantized.items():
        if kind and tp > 1:
            raise UserError(
                f"{section}.quantize cannot serve tp={tp}: the blocks that are quantized would depend on the split. "
                "Use pp, ep or dp"
            )
        if kind:
            import_quantizer()


def _check_attention(model: Pretrained, device: torch.device, precision: str, wanted: str, key: str) -> None:
    choose_path(model.spec, device, DTYPES[precision], wanted, key)
    if model.spec.vision:
        choose_path(model.spec.vision.tower, device, DTYPES[precision], wanted, key)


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
        SamplingParams(rollout.temperature, rollout.top_p, rollout.top_k),
        frozenset(stop for stop in stops if stop is not None),
        read_pixels=form.images.pixels if form.images else None,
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
    if inputs.teacher and any(dataset.has_images for dataset in inputs.datasets.values()):
        ours, theirs = (
            v and (v.patch_shape, v.merge) for v in (inputs.student.spec.vision, inputs.teacher.spec.vision)
        )
        if ours != theirs:
            raise UserError(
                f"The data has images, so {inputs.teacher.name} needs a vision encoder with the student's patches"
            )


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

    (student, tokenizer), manifest, teacher = open_student(config), read_cache(config, role == "cache"), None
    if config.model.quantize and not student.spec.adapters and role in ("train", "actor"):
        raise UserError("model.quantize freezes the model, so training needs an adapter. Set model.lora.rank")
    if not config.eval.adapters and not student.spec.adapters:
        raise UserError("eval.adapters=false needs a model with an adapter. Set model.lora.path")
    if not config.eval.adapters and student.spec.replaced:
        raise UserError("eval.adapters=false cannot undo an adapter that replaces whole tensors. Evaluate its base")
    warn_about_sparsity(config)
    if config.teacher.path is not None and manifest is None:
        teacher = open_teacher(config)
    # With actors, they run a sparse teacher and the learner runs an exact one.
    other_side = "train" if config.teacher.top_k else "actor"
    runs_teacher = teacher is not None and not (config.rollout.mode == "async" and role == other_side)
    _check_layouts(config, student, teacher if runs_teacher else None)
    _check_attention(student, device, run.precision, config.model.attention, "model.attention")
    if teacher is not None and runs_teacher:
        _check_attention(teacher, device, run.precision, config.teacher.attention, "teacher.attention")
    chunks = parallel.pp * parallel.virtual_stages
    layers = split_layers(student.spec, chunks, parallel.first_stage_layers, parallel.last_stage_layers)

    rows, voice = student.spec.vocab, None
    if manifest is not None:
        manifest.check(config, rows, vocabulary_digest(tokenizer))
        rows, voice = manifest.vocab_rows, TeacherVoice(manifest.style, manifest.stop_ids, manifest.vocabularies)
    elif teacher is not None:
        rows, voice = min(rows, teacher.spec.vocab), live_voice(config, teacher, tokenizer)
    form = choose_format(tokenizer, voice.style if voice else None, config.data)
    if student.spec.vision and student.folder:
        form = replace(form, images=ImageReader(student.spec.vision, student.folder.path))
    warn_about_stop_tokens(student, voice, form)

    answerer = _answerer(config, form, student.stop_ids + (voice.stop_ids if voice else []))
    scoring = Scoring.of(config)
    datasets = load_datasets(config, splits, form, rows, config.rollout.mode != "none" or role == "generate")
    inputs = Inputs(
        config, device, student, teacher, runs_teacher, manifest, voice, layers, rows, answerer, scoring, datasets
    )
    _check_data(inputs, role)
    return inputs
