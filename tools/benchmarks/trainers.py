"""One training job, through Stillhouse or through TRL or the transformers Trainer."""

import os
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.checkpoint.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.config.schema import Config
from stillhouse.core.device import peak_memory, synchronize
from stillhouse.core.training.loop import train_step
from stillhouse.core.training.stages import Stage, plan_stages
from stillhouse.tools.benchmarks.jobs import start_stage
from stillhouse.tools.benchmarks.turns import Pause

PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise")
PROFILED_STEPS = 3


@dataclass
class Result:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)  # with rollouts, those that were sampled
    peak_bytes: int = 0
    mfu_per_speed: float | None = None
    ratio_to_products: float | None = None  # those of the linear layers and the head
    ratio_with_attention: float | None = None  # to those and the attention kernels, which fuse theirs with a softmax


def _drawn(name: str, shape: tuple[int, ...], device: torch.device, rows: range) -> Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape, device=device).normal_(float(len(shape) == 1), 0.02, generator=generator)


def _with_quick_weights(stage: Stage) -> Stage:
    """Random weights drawn on the device, which takes seconds for a large model, and the same in every process."""

    def quick(model: Pretrained) -> Pretrained:
        made = {
            name: StoredTensor.made(t.shape, t.dtype, partial(_drawn, name, t.shape, stage.inputs.device), t.shape[0])
            for name, t in model.weights().items()
            if model.folder is None and ".lora_" not in name
        }
        return replace(model, weights=lambda: model.weights() | made)

    inputs = stage.inputs
    return replace(
        stage, inputs=replace(inputs, student=quick(inputs.student), teacher=inputs.teacher and quick(inputs.teacher))
    )


def _profiled_ratios(step: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """One step's time over that of its matmuls, and over that of those and its attention kernels."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce its start and stop
    with torch.profiler.profile() as profile:
        began = time.perf_counter()
        step()
        synchronize(device)
        seconds = time.perf_counter() - began
    clock = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
    spent = {event.key: getattr(event, clock) / 1e6 for event in profile.key_averages()}
    products = sum(spent.get(name, 0) for name in PRODUCTS)
    attention = sum(own for name, own in spent.items() if name.startswith("aten::") and "attention" in name)
    return seconds / products, seconds / (products + attention)


def run_stillhouse(config: Config, pause: Pause = lambda: None) -> Result:
    """The config's last steps are not timed: the profiler splits them into matmuls and the rest."""
    stage, result = _with_quick_weights(plan_stages(config)[0]), Result()
    started, device = start_stage(stage), stage.inputs.device
    for _ in stage.steps[:-PROFILED_STEPS]:
        pause()
        began, row = time.perf_counter(), train_step(*started, lambda: False)[0] or {}
        synchronize(device)
        result.seconds.append(time.perf_counter() - began)
        result.losses.append(row["loss"])
        result.tokens.append(row["tokens" if config.rollout.mode == "none" else "target_tokens"])
        result.mfu_per_speed = row["mfu"] * row["step_seconds"] / result.tokens[-1]
    result.peak_bytes = peak_memory(device)
    if config.rollout.mode == "none":
        ratios = []
        for _ in range(PROFILED_STEPS):
            pause()
            ratios.append(_profiled_ratios(partial(train_step, *started, lambda: False), device))
        result.ratio_to_products, result.ratio_with_attention = statistics.median_low(ratios)
    return result


def _load_peer(source: Pretrained, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**source.config), dtype=dtype)
    if source.adapter_config:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(**source.adapter_config))
    weights: Tensors = source.weights()
    for name, parameter in model.named_parameters():
        stored = name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".default", "")
        weights[stored].read_into(parameter.data, (0,) * parameter.ndim)
    return model


def _collate(rows: list[dict[str, list[int]]], flat: bool) -> dict[str, Tensor]:
    ids, labels = ([torch.tensor(row[key]) for row in rows] for key in ("input_ids", "labels"))
    if flat:
        positions = torch.cat([torch.arange(len(own)) for own in ids])
        return {"input_ids": torch.cat(ids)[None], "labels": torch.cat(labels)[None], "position_ids": positions[None]}
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    mask = pad([torch.ones_like(own) for own in ids])
    return {"input_ids": pad(ids), "labels": pad(labels, padding_value=-100), "attention_mask": mask}


def _peer_trainer(stage: Stage, library: str, batching: str, common: dict[str, Any]) -> Any:
    import transformers
    from datasets import Dataset

    inputs, config, dataset = stage.inputs, stage.inputs.config, stage.inputs.datasets["train"]
    # Like ours, full training keeps fp32 weights under bf16 arithmetic, and a frozen model does not.
    model = _load_peer(inputs.student, inputs.device, inputs.dtype if inputs.student.adapter_config else torch.float32)
    teacher = inputs.teacher and _load_peer(inputs.teacher, inputs.device, inputs.dtype)
    samples, tokenizer = [n for step in stage.steps for n in stage.order.samples(step)], inputs.text_format.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if config.rollout.mode != "none":
        from trl import DistillationConfig, DistillationTrainer

        model.generation_config.eos_token_id = list(inputs.answerer.sampling.stop_ids)
        prompts = Dataset.from_list(
            [{"prompt": [{"role": "user", "content": dataset.prompt(n).given}]} for n in samples]
        )
        settings = DistillationConfig(
            max_completion_length=config.rollout.max_new_tokens, beta=1.0, shuffle_dataset=False, **common
        )
        return DistillationTrainer(model, teacher, settings, prompts, processing_class=tokenizer)
    rows = Dataset.from_list(
        [{"input_ids": dataset.ids(n).tolist(), "labels": dataset.labels(n).tolist()} for n in samples]
    )
    shared = {
        "train_dataset": rows,
        "processing_class": tokenizer,
        "data_collator": partial(_collate, flat=batching == "packed"),
    }
    common |= {"train_sampling_strategy": "sequential"}
    if teacher:
        from trl.experimental.gkd import GKDConfig, GKDTrainer

        return GKDTrainer(
            model, teacher, GKDConfig(lmbda=0.0, beta=0.0, temperature=1.0, max_length=None, **common), **shared
        )
    if library == "transformers":
        return transformers.Trainer(model, transformers.TrainingArguments(**common), **shared)
    from trl import SFTConfig, SFTTrainer

    return SFTTrainer(
        model, SFTConfig(max_length=None, dataset_kwargs={"skip_prepare_dataset": True}, **common), **shared
    )


def run_peer(
    config: Config, library: str, batching: str, liger: bool, peer_tokens: int, pause: Pause = lambda: None
) -> Result:
    """`batching` is padded, packed or single."""
    import transformers

    stage, result = _with_quick_weights(plan_stages(config)[0]), Result()
    config, device, size = stage.inputs.config, stage.inputs.device, config.train.batch_size

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            pause()
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            synchronize(device)
            result.seconds.append(time.perf_counter() - self.began)

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                result.losses.append(logs["loss"])
                fixed = stage.inputs.datasets["train"].lengths[stage.order.samples(len(result.losses))].sum()
                result.tokens.append(
                    float(fixed) if config.rollout.mode == "none" else logs["completions/mean_length"] * size
                )

    # A peer cannot size its own batches, so it gets as many samples at once as `peer_tokens` holds.
    together = 1 if batching == "single" else min(size, max(1, peer_tokens // config.model.max_seq_len))
    options: dict[str, Any] = {"per_device_train_batch_size": together, "gradient_accumulation_steps": size // together}
    options |= {
        "max_steps": len(stage.steps) - PROFILED_STEPS,
        "learning_rate": config.optim.lr,
        "lr_scheduler_type": "constant",
    }
    options |= {"adam_beta2": config.optim.betas[1], "optim": "adamw_torch_fused", "logging_steps": 1}
    options |= {"use_cpu": device.type == "cpu", "bf16": device.type == "cuda", "use_liger_kernel": liger}
    options |= {"gradient_checkpointing": False, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = _peer_trainer(
            stage, library, batching, options | {"output_dir": folder, "remove_unused_columns": False}
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Clock())
        trainer.train()
    result.peak_bytes = peak_memory(device)
    return result
