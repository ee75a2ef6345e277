"""`Engine`: what a Python script trains with, and what `stillhouse train`, the actors and evaluation run on."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.core.build.adapter import with_unreached_parts
from stillhouse.core.build.inputs import Inputs, build_generator, read_inputs
from stillhouse.core.build.keywords import Settings, section_settings
from stillhouse.core.build.model_files import carried_tensors, fp32_source, model_files
from stillhouse.core.build.parts import StartingWeights, build_parts, evaluate_split
from stillhouse.core.build.pretrained import Model, PathName, Teachers, checked_student, teacher_settings
from stillhouse.core.build.samples import GivenPrompt, read_prompt
from stillhouse.core.build.sizing import SamplerCapacity, choose_sizes, show_decoder_limits
from stillhouse.core.checkpoint.hf.peft_format import trained_tokens
from stillhouse.core.checkpoint.index import is_checkpoint, open_verified
from stillhouse.core.checkpoint.publishing import Files, replacing
from stillhouse.core.checkpoint.saver import Saver
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.effects import EPISODE_KEYS, unused_when_sampling
from stillhouse.core.config.loading import make_config
from stillhouse.core.config.schema import Config
from stillhouse.core.config.teacher_rules import SELF
from stillhouse.core.data.rows.types import text_of
from stillhouse.core.data.sample import Rollout
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.episodes.episode import Episode, rollouts_of
from stillhouse.core.episodes.toolbox import Toolbox
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.inference.rollout_engine import Completion
from stillhouse.core.inference.sampler import LocalEngine
from stillhouse.core.model.attention.rope import check_sampled_length
from stillhouse.core.model.freezing import trainable_names
from stillhouse.core.monitoring.metrics import Metrics
from stillhouse.core.optim.param_groups import ParamGroup, assign_groups
from stillhouse.core.rewards.completions import CompletionGenerator
from stillhouse.core.training.engine import BaseEngine, check_same_call
from stillhouse.core.utils.device import DTYPES, free_gpu_memory
from stillhouse.core.utils.errors import UserError, on_every_rank
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import Mesh

SAMPLING_KEYS = ("max_new_tokens", "temperature", "top_p", "top_k", "stop_tokens", "samples_per_prompt", *EPISODE_KEYS)
SCHEDULE_KEYS = ("schedule", "warmup_steps", "warmup_ratio", "warmup_start_ratio", "min_lr_ratio", "decay_ratio")
# Of the sections that mostly describe a whole run, the keys that concern an engine.
SECTION_KEYS = {
    "rollout": (*SAMPLING_KEYS, "max_batch", "cache_gib"),
    "train": ("micro_batch_tokens", "compile"),
    "data": ("packing", "share_prefixes"),
    "run": ("seed", "export_dtype"),
}
LENGTH_STEP = 128  # the sampler's longest sequence grows by this, so that it is seldom made anew


class Engine(BaseEngine):
    """Trains a student, one call at a time, on any layout. Every rank must make the same calls with the same samples.

    Each dict holds keys of the config's section of that name, with the same defaults and checks.

    Args:
        student: What `Model.from_pretrained` returned.
        teacher: What `Teacher.from_pretrained` returned, or a dict of those by name, for `Sample.teacher` to choose.
        loss: The terms and their weights, such as `{"ce_weight": 0.1}`. `terms` may hold your own functions.
        optim: The optimizer, such as `{"name": "muon"}`. It has no schedule: pass each step's rate to `optim_step`.
        rollout: The sampling keys, as defaults for `generate`, and `max_batch` and `cache_gib`.
        train: `micro_batch_tokens` and `compile`.
        data: `packing` and `share_prefixes`.
        run: `seed` and `export_dtype`.
    """

    def __init__(
        self,
        student: Model,
        teacher: Teachers = None,
        *,
        loss: Mapping[str, Any] | None = None,
        optim: Mapping[str, Any] | None = None,
        rollout: Mapping[str, Any] | None = None,
        train: Mapping[str, Any] | None = None,
        data: Mapping[str, Any] | None = None,
        run: Mapping[str, Any] | None = None,
    ) -> None:
        student = checked_student(student)
        mesh = student.mesh
        of_teachers = teacher_settings(teacher, student)
        settings = mesh.settings | student.settings | of_teachers
        sections = {"loss": loss, "optim": optim, "rollout": rollout, "train": train, "data": data, "run": run}
        for name, keys in sections.items():
            settings |= section_settings(name, {} if keys is None else keys, SECTION_KEYS.get(name), "An Engine")
        config = _engine_config(settings)

        def read() -> tuple[Inputs, StartingWeights, dict[str, ParamGroup]]:
            inputs = read_inputs(
                config, [], "engine", run_has_images=lambda: student.has_images, text_format=student.text_format
            )
            spec = inputs.student.spec
            groups = assign_groups(spec, trainable_names(spec, config.model.freeze), config.optim)
            return inputs, StartingWeights.of(inputs), groups

        inputs, weights, groups = on_every_rank(mesh.host, read)  # one node may download for far longer than another
        if student.engine is not None:
            student.trained_weights = student.engine.hand_over()
            student.engine = None
        self._start(inputs, mesh, _continued(weights, student.trained_weights, inputs), groups)
        self.has_changed = bool(student.trained_weights)
        student.trained_weights = {}
        if tokens := trained_tokens(inputs.student.adapter_config or {}):  # a later engine trains the same rows
            student.settings = student.settings | {"model.lora.tokens": tokens}
        self._student: Model | None = student
        self._has_own_peak_lr = "optim.lr" in settings
        student.engine = self
        student.teacher_settings = of_teachers
        mesh.resources.engines.add(self)

    @classmethod
    def from_inputs(
        cls,
        inputs: Inputs,
        mesh: Mesh,
        weights: StartingWeights,
        groups: dict[str, ParamGroup] | None = None,
        capacity: SamplerCapacity | None = None,
    ) -> "Engine":
        """Makes the engine of a command, which has read its config already. Without `groups` it trains nothing."""
        engine = cls.__new__(cls)
        engine._start(inputs, mesh, weights, groups or {}, capacity)
        return engine

    def _start(
        self,
        inputs: Inputs,
        mesh: Mesh,
        weights: StartingWeights,
        groups: dict[str, ParamGroup],
        capacity: SamplerCapacity | None = None,
    ) -> None:
        self.inputs = inputs
        self._student = None
        self._has_own_peak_lr = True
        self._free_bytes = free_gpu_memory(mesh.device)  # before anything is loaded, as the planner counts
        self._carried = carried_tensors(inputs.student, weights.student)
        self._fp32_source = fp32_source(inputs.student) if groups else {}
        self._generators: dict[str, tuple[CompletionGenerator, int]] = {}  # by the keywords of `generate`
        self._capacity: SamplerCapacity | None = None  # the most that `generate` has asked of `_sampler`
        self._sampler: LocalEngine | None = None
        self._generate_calls = (0, 0)  # the step of the last call, and how many that step has had
        super().__init__(build_parts(inputs, mesh, weights, groups, capacity))

    @property
    def _text_format(self) -> TextFormat:
        """The format in which `read_samples` read the student's samples, or else the config's."""
        return (self._student and self._student.text_format) or self.inputs.text_format

    def _learning_rates(self, lr: float | None, lr_factor: float) -> tuple[float, float]:
        if lr is not None and not self._has_own_peak_lr and any(group.lr for group in self.optimizer.groups.values()):
            raise UserError(
                "A group has a learning rate of its own, which keeps its ratio to optim.lr as `lr` changes. "
                "Set optim.lr to the peak of your schedule, or pass lr_factor in place of lr"
            )
        return super()._learning_rates(lr, lr_factor)

    def generate(self, prompts: Sequence[Any], *, seed: int | None = None, **rollout: Any) -> list[Rollout]:
        """Samples from the present weights. Returns each prompt's completions in turn, as samples to train on.

        Args:
            prompts: All the prompts, on every rank. Each is a list of ids, a text, a list of messages, a row, or a
                `Sample`, whose last answer is then written anew. Text goes through the chat template, if there is one.
            seed: Makes the draws the same at every call. By default they follow from `run.seed` and the step, and
                differ from call to call.
            **rollout: `max_new_tokens`, `temperature`, `top_p`, `top_k`, `stop_tokens` and `samples_per_prompt`. With
                `tools` or an `environment` each completion is an episode, within limits such as `max_turns`.
        """
        self._check_is_calibrated("generate")
        ranks = self.mesh.host
        call = f"generate(seed={seed})"
        try:
            rollout = section_settings("rollout", rollout, SAMPLING_KEYS, "generate")  # functions get their names
            call = f"generate(seed={seed}, {rollout})"
            generator, samples_per_prompt = self._generator(rollout)
            given = self._read_prompts(prompts, generator.episodes.toolbox if generator.episodes else None)
            seeds = self._seeds(seed, len(given))
        except UserError as error:
            check_same_call(ranks, call, error=error)
            raise
        check_same_call(ranks, call, [zlib.crc32(np.array(each.prompt.ids).tobytes()) for each in given])
        length = generator.longest(max(len(each.prompt.ids) for each in given))
        sampler = self._sampler_for(len(given) * samples_per_prompt, length, generator.max_new_tokens)
        complete = partial(generator.complete, sampler, [each.prompt for each in given], seeds, samples_per_prompt)
        groups = self.parts.memory_retry.run(complete).completions
        pairs = [(each, completion) for each, group in zip(given, groups, strict=True) for completion in group]
        return [rollout for number, pair in enumerate(pairs) for rollout in _rollouts(*pair, number, generator)]

    def _generator(self, keywords: Settings) -> tuple[CompletionGenerator, int]:
        """Returns how to sample, and how many completions a prompt gets."""
        key = repr(keywords)
        if key not in self._generators:
            usual = asdict(self.inputs.config.rollout)
            settings = section_settings("rollout", {name: usual[name] for name in SAMPLING_KEYS})
            settings |= keywords
            config = make_config(settings | {"model.path": "none", "model.max_seq_len": self.parts.checker.max_length})
            for sentence in unused_when_sampling(config):
                log.warning("%s", sentence)
            stop_ids = self.inputs.generator.sampling.stop_ids
            generator = build_generator(config, self.inputs.text_format, stop_ids, Toolbox.load(config.rollout))
            self._generators[key] = generator, config.rollout.samples_per_prompt
        generator, samples_per_prompt = self._generators[key]
        if (end_of_turn := self._text_format.end_of_turn_id) is not None:
            sampling = replace(generator.sampling, stop_ids=generator.sampling.stop_ids | {end_of_turn})
            generator = replace(generator, sampling=sampling)
        return generator, samples_per_prompt

    def _read_prompts(self, prompts: Any, toolbox: Toolbox | None) -> list[GivenPrompt]:
        if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__iter__"):
            raise UserError(f"prompts must be a list of prompts, not a {type(prompts).__name__}. Put it in a list")
        checker = self.parts.checker
        given = [
            read_prompt(each, f"prompts[{index}]", self._text_format, checker, toolbox)
            for index, each in enumerate(prompts)
        ]
        if not given:
            raise UserError("prompts is empty. Give at least one prompt")
        return given

    def _seeds(self, seed: int | None, prompts: int) -> list[tuple[int, ...]]:
        if seed is not None:
            if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
                raise UserError(f"seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}")
            return [(int(seed), index) for index in range(prompts)]
        last_step, calls = self._generate_calls
        calls = calls + 1 if last_step == self.step else 1
        self._generate_calls = (self.step, calls)
        return [(self.parts.seed, self.step, calls, index) for index in range(prompts)]

    def _sampler_for(self, samples: int, length: int, new_tokens: int) -> LocalEngine:
        """Returns the sampler of `generate`, which is made anew when a call asks more of it than any before."""
        check_sampled_length(self.model.spec, length)
        before = self._capacity
        if before is not None and self._sampler is not None and before.covers(samples, length):
            return self._sampler
        if self._sampler is not None:
            self._sampler.release()
        length = min(self.parts.checker.max_length, length + -length % LENGTH_STEP)
        if before is not None:
            samples = max(samples, before.samples)
            length = max(length, before.length)
        # A run has shared the memory out already, so a callback's sampler keeps nothing between its calls.
        is_own = self.inputs.kind.command == "engine"
        self._capacity = SamplerCapacity(samples, length, new_tokens, is_frequent=is_own)
        sizes = choose_sizes(
            self.inputs, self.mesh, self.optimizer.groups, self.model, self._capacity, self._free_bytes
        )
        assert sizes.decoder is not None
        show_decoder_limits(sizes.decoder)
        self._sampler = LocalEngine(Decoder(self.model, sizes.decoder))
        if is_own:
            retry = self.parts.memory_retry
            for key, batcher in retry.batchers.items():  # those at `auto` make room for the KV cache
                tokens = sizes.micro_batch_tokens if key.startswith("train.") else sizes.teacher_micro_batch_tokens
                batcher.resize(min(batcher.budget, tokens))
            self.parts.memory_retry = replace(retry, decoder=self._sampler.decoder)
        return self._sampler

    def evaluate(self, split: str, step: int) -> Metrics:
        """Returns the metrics of a command's `val` or `test` data. A script has `forward` and `generate` instead."""
        if split not in self.inputs.datasets:
            raise UserError(f"This engine has no data.{split}. Pass your samples to `forward`")
        return self.parts.memory_retry.run(partial(evaluate_split, self.inputs, self, split, step))

    def saver(self, files: Files) -> Saver:
        """Returns what writes this model's checkpoints and exports, with these small files."""
        return Saver(self.mesh, files, self._carried, self.model.dtype, self._fp32_source)

    def save(self, folder: PathName) -> None:
        """Writes a checkpoint with the weights, the optimizer's state and the step. It loads on any layout.

        Args:
            folder: A new or empty folder, or one that `save` wrote before, which is then replaced.
        """
        state = self.parts.state
        self._write("save", folder, lambda saver, path: saver.save(path, state.step, state.views(), state.scalars()))

    def export(self, folder: PathName, dtype: str | None = None) -> None:
        """Writes a Hugging Face folder with the tokenizer and a model card or, under LoRA, a PEFT adapter.

        With `quantize_aware`, the folder is in the format of compressed-tensors.

        Args:
            folder: A new or empty folder, or one that `export` wrote before, which is then replaced.
            dtype: `bf16`, `fp16` or `fp32`. By default it is `run.export_dtype`, and so the training precision.
        """
        dtype = dtype or self.inputs.config.run.export_dtype
        if dtype not in DTYPES:
            raise UserError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")

        def write(saver: Saver, path: Path) -> None:
            views = self.parts.state.export_views()
            saver.export(path, views, self.model.spec, DTYPES[dtype], notes={}, as_int4=self.model.rounded)

        self._write("export", folder, write)

    def _write(self, call: str, folder: PathName, write: Callable[[Saver, Path], None]) -> None:
        self._check_is_calibrated(call)
        target = Path(folder).expanduser()
        check_same_call(self.mesh.host, f"{call}({str(target)!r})")
        inputs = self.inputs
        if self._text_format is not inputs.text_format:
            inputs = replace(inputs, text_format=self._text_format)
        saver = self.saver(model_files(inputs))
        models = [inputs.student, inputs.student.base, *(teacher.model for teacher in inputs.teachers)]
        in_use = [model.folder.path for model in models if model is not None and model.folder is not None]
        with replacing(target, call, in_use, self.mesh.host) as path:
            write(saver, path)
            saver.wait()

    def load(self, folder: PathName) -> None:
        """Restores the weights, the optimizer's state and the step from a checkpoint, and clears the gradient.

        Args:
            folder: What `save` wrote on any layout, or a run's `checkpoints/step-N`.
        """
        path = Path(folder).expanduser()
        check_same_call(self.mesh.host, f"load({str(path)!r})")
        if not is_checkpoint(path):
            raise UserError(
                f"{path} is not a checkpoint. Give what `save` wrote, or a run's checkpoints/step-N. "
                "A Hugging Face folder goes to Model.from_pretrained"
            )
        self.parts.state.load(with_unreached_parts(open_verified(path, self.mesh), self.inputs.student))
        self.zero_grad()
        self.has_changed = True
        self._generate_calls = (0, 0)

    def close(self, why: str = "", waits: bool = True) -> None:
        if self._sampler is not None:
            self._sampler.release()
        self._sampler = None
        super().close(why, waits)


def _engine_config(settings: Settings) -> Config:
    for key in SCHEDULE_KEYS:
        if settings.get(f"optim.{key}") not in (None, 0, "constant"):
            raise UserError(f"An Engine has no schedule, so no use for optim.{key}. Pass each step's lr to optim_step")
    return make_config(settings)


def _continued(weights: StartingWeights, reached: Tensors, inputs: Inputs) -> StartingWeights:
    """Returns `weights` for a student that an earlier engine has trained. What starts as a copy of it starts there."""
    if not reached:
        return weights
    student = weights.student | reached
    copies = {teacher.name: student for teacher in inputs.teachers if teacher.settings.path == SELF}
    return StartingWeights(student, {**weights.teachers, **copies}, reference=lambda: student)


def _rollouts(given: GivenPrompt, completion: Completion, number: int, generator: CompletionGenerator) -> list[Rollout]:
    prompt = given.prompt
    fields: dict[str, Any] = {"teacher": given.teacher, "prompt": prompt, "number": number}
    fields["temperature"] = generator.sampling.params.temperature
    if isinstance(completion, Episode):
        outcome = completion.outcome
        reward = None if math.isnan(outcome.reward) else outcome.reward
        fields |= {"text": text_of(outcome.messages[-1]), "messages": outcome.messages, "reward": reward}
    elif generator.text_format.tokenizer is not None:
        fields["text"] = generator.text(completion.ids)
    rollouts = rollouts_of(prompt.ids, completion, prompt.images, given.row, **fields)
    for rollout in rollouts:  # a script gets lists, as it does from `read_samples`
        rollout.input_ids = rollout.input_ids.tolist()
        rollout.labels = rollout.labels.tolist()
        rollout.tensors = {name: values.tolist() for name, values in rollout.tensors.items()}
    return rollouts
