"""Runs a training job through TRL or the transformers Trainer, with the very model and samples that Stillhouse has."""

import importlib.util
import json
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.config.schema import Config
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.episodes.runner import EpisodeRunner
from stillhouse.core.run.stages import Stage
from stillhouse.core.utils.device import peak_memory
from stillhouse.core.utils.user_code import import_function
from stillhouse.tools.benchmarks.harness import Timing
from stillhouse.tools.benchmarks.jobs import benchmark_stage
from stillhouse.tools.benchmarks.measure import Profile
from stillhouse.tools.benchmarks.models import load_peer
from stillhouse.tools.benchmarks.processes import Pause


@dataclass
class JobResult(Timing):
    """Records each step of a training job, including the first, which warms up."""

    losses: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)  # with rollouts, those that were sampled
    peak_bytes: int = 0
    mfu_per_speed: float = 0.0  # only Stillhouse gives this and the profiles
    profiles: list[Profile] = field(default_factory=list)

    @property
    def tokens_per_second(self) -> float:
        return sum(self.tokens[1:]) / sum(self.seconds[1:])


def uses_liger(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None


def _collate(rows: list[dict[str, list[int]]], packed: bool) -> dict[str, Tensor]:
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    labels = [torch.tensor(row["labels"]) for row in rows]
    if packed:
        positions = torch.cat([torch.arange(len(sample)) for sample in ids])
        return {"input_ids": torch.cat(ids)[None], "labels": torch.cat(labels)[None], "position_ids": positions[None]}
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    mask = pad([torch.ones_like(sample) for sample in ids])
    return {"input_ids": pad(ids), "labels": pad(labels, padding_value=NO_TARGET), "attention_mask": mask}


def _peer_with_tools(
    inputs: Inputs, episodes: EpisodeRunner, model: Any, teacher: Any, prompts: list[Any], options: dict[str, Any]
) -> Any:
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer

    rollout = inputs.config.rollout
    tokenizer = inputs.text_format.tokenizer
    call_format = episodes.reader(inputs.text_format).call_format
    if call_format is not None:  # TRL has response templates only for the chat templates that it knows
        tokenizer.response_template = call_format.response_template
    # TRL limits a whole episode's tokens, and counts the turns that have calls.
    limits = {"max_completion_length": rollout.max_turns * rollout.max_new_tokens}
    settings = DistillationConfig(beta=1.0, max_tool_calling_iterations=rollout.max_turns - 1, **options | limits)
    tools = list(episodes.toolbox.functions.values())
    data = Dataset.from_list(prompts)
    return DistillationTrainer(model, teacher, settings, data, processing_class=tokenizer, tools=tools)


def _peer_trainer(stage: Stage, library: str, batching: str, options: dict[str, Any]) -> Any:
    import transformers
    from datasets import Dataset

    inputs = stage.inputs
    dataset = stage.dataset
    samples = [sample for step in stage.steps for sample in stage.order.samples(step)]
    tokenizer = inputs.text_format.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # Like ours, full training keeps fp32 weights under bf16 arithmetic, and a frozen model does not.
    model = load_peer(inputs.student, inputs.device, inputs.dtype if inputs.student.adapter_config else torch.float32)
    teacher = inputs.teacher and load_peer(inputs.teacher, inputs.device, inputs.dtype)

    if inputs.kind.has_pairs:
        from trl import DPOConfig, DPOTrainer

        rows = [json.loads(line) for line in Path(dataset.parts[0].source.path).read_text().splitlines()]
        pairs = Dataset.from_list([rows[sample // 2] for sample in samples[::2]])
        reference = load_peer(inputs.student, inputs.device, inputs.dtype)
        settings = DPOConfig(max_length=None, train_sampling_strategy="sequential", **options)
        return DPOTrainer(model, reference, settings, train_dataset=pairs, processing_class=tokenizer)

    if inputs.kind.has_rollouts:
        from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer

        model.generation_config.eos_token_id = list(inputs.generator.sampling.stop_ids)
        given = [dataset.prompt(sample).given for sample in samples]
        prompts = [{"prompt": [{"role": "user", "content": text}] if isinstance(text, str) else text} for text in given]
        rollout = inputs.config.rollout
        options = options | {"max_completion_length": rollout.max_new_tokens, "shuffle_dataset": False}
        if inputs.generator.episodes is not None:
            return _peer_with_tools(inputs, inputs.generator.episodes, model, teacher, prompts, options)
        if rollout.rewards:
            rewards = [import_function(str(name), "rollout.rewards") for name in rollout.rewards]
            settings = GRPOConfig(num_generations=rollout.samples_per_prompt, **options)
            return GRPOTrainer(model, rewards, settings, Dataset.from_list(prompts), processing_class=tokenizer)
        settings = DistillationConfig(beta=1.0, **options)
        return DistillationTrainer(model, teacher, settings, Dataset.from_list(prompts), processing_class=tokenizer)

    rows = [
        {"input_ids": dataset.ids(sample).tolist(), "labels": dataset.labels(sample).tolist()} for sample in samples
    ]
    data = {
        "train_dataset": Dataset.from_list(rows),
        "processing_class": tokenizer,
        "data_collator": partial(_collate, packed=batching == "packed"),
    }
    options = options | {"train_sampling_strategy": "sequential"}
    if teacher:
        from trl.experimental.gkd import GKDConfig, GKDTrainer

        if options["use_liger_kernel"]:  # the trainer gives Liger's kernels only to the student
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(teacher)
        settings = GKDConfig(lmbda=0.0, beta=0.0, temperature=1.0, max_length=None, **options)
        return GKDTrainer(model, teacher, settings, **data)
    if library == "transformers":
        return transformers.Trainer(model, transformers.TrainingArguments(**options), **data)
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(max_length=None, dataset_kwargs={"skip_prepare_dataset": True}, **options)
    return SFTTrainer(model, settings, **data)


def _training_arguments(stage: Stage, batching: str, peer_tokens: int) -> dict[str, Any]:
    config = stage.inputs.config
    device = stage.inputs.device
    batch_size = config.train.batch_size
    # A peer cannot size its own micro-batches, so it gets as many samples at once as `peer_tokens` holds.
    micro_batch_size = 1 if batching == "single" else min(batch_size, max(1, peer_tokens // config.model.max_seq_len))
    return {
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": batch_size // micro_batch_size,
        "learning_rate": config.optim.lr,
        "lr_scheduler_type": "constant",
        "adam_beta2": config.optim.betas[1],
        "optim": "adamw_torch_fused",
        "use_cpu": device.type == "cpu",
        "bf16": device.type == "cuda",
        "use_liger_kernel": uses_liger(device),
        "gradient_checkpointing": False,
        "remove_unused_columns": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def run_peer(
    config: Config, library: str, batching: str, peer_tokens: int, pause: Pause = lambda: None, spare_steps: int = 0
) -> JobResult:
    """Times a peer's steps, and leaves out the config's last `spare_steps`. `batching` is padded, packed or single."""
    import transformers

    stage = benchmark_stage(config)
    inputs = stage.inputs
    result = JobResult()
    timed_step = ExitStack()

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            pause()
            timed_step.enter_context(result.round(inputs.device))

        def on_step_end(self, *_: Any, **__: Any) -> None:
            timed_step.close()

        def on_train_end(self, *_: Any, **__: Any) -> None:
            pause()  # so that the last step's turn holds no more than the others

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" not in logs:
                return
            result.losses.append(logs["loss"])
            if inputs.kind.has_rollouts:
                result.tokens.append(logs["completions/mean_length"] * config.train.batch_size)
            else:
                samples = stage.order.samples(step=len(result.losses))
                result.tokens.append(float(stage.dataset.lengths[samples].sum()))

    with tempfile.TemporaryDirectory() as folder:
        options = _training_arguments(stage, batching, peer_tokens)
        options |= {"output_dir": folder, "max_steps": len(stage.steps) - spare_steps}
        trainer = _peer_trainer(stage, library, batching, options)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Clock())
        trainer.train()
    result.peak_bytes = peak_memory(inputs.device)
    return result
