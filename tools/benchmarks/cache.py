"""The teacher cache at its defaults: size on disk, gradient error, decoding speed, and the cost of a step."""

import argparse
import statistics
import time

import torch
from torch import Tensor

from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.data.sample import Selection
from stillhouse.core.model.passes import forward_only
from stillhouse.core.objectives.interface import Counts
from stillhouse.core.teacher.cache.reading import CachedTeacher
from stillhouse.kernels.head.chunks import HeadGradients
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.tools.benchmarks.harness import Options, Rows, time_in_turns
from stillhouse.tools.benchmarks.jobs import StartedRun, add_quickstart_arguments, quickstart, start_job

DECODING_SECONDS = 0.2
DECODED_SAMPLES = 32  # at a time, as in a step of the default size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_quickstart_arguments(parser, "model", "teacher", "data")
    parser.add_argument("--samples", type=int, default=64, help="the first of the data (default: 64)")


def _hidden_gradients(run: StartedRun) -> Tensor:
    """Returns the summed loss's gradient of the hidden states, `[targets, hidden]`, for all targets of the data."""
    dataset = run.stage.inputs.datasets["train"]
    parts = run.engine.parts
    loss = parts.fixed_loss
    batches = parts.batches.build(Selection(dataset, range(len(dataset))), loss, lambda index: ForwardMode()).batches

    def gradient(index: int, hidden: Tensor) -> Tensor:
        grad_hidden = torch.empty_like(hidden, dtype=torch.float32)
        loss.objective.run(batches[index], hidden, Counts.of_one_sample(targets=1), HeadGradients(grad_hidden))
        return grad_hidden

    return torch.cat(forward_only(run.engine.model, [batch.batch for batch in batches], gradient)).double()


def _decoding_speed(run: StartedRun) -> float:
    """Returns the tokens per second of lookup and decoding, which run on one thread."""
    dataset = run.stage.inputs.datasets["train"]
    teacher = run.engine.parts.batches.teachers[""]
    assert isinstance(teacher, CachedTeacher)
    tokens = 0
    began = time.perf_counter()
    while time.perf_counter() - began < DECODING_SECONDS:
        for start in range(0, len(dataset), DECODED_SAMPLES):
            samples = range(start, min(start + DECODED_SAMPLES, len(dataset)))
            tokens += sum(len(top.ids) for top in teacher.decode(dataset, samples))
    return tokens / (time.perf_counter() - began)


def run(options: Options) -> Rows:
    settings = {"data.max_samples": options.samples}
    config = quickstart(options, settings | {"teacher.cache": str(options.folder)})
    fill_cache(config)
    cache_bytes = sum(path.stat().st_size for path in options.folder.iterdir())
    exact = _hidden_gradients(start_job(quickstart(options, settings | {"teacher.top_k": 0, "optim.name": "none"})))
    cached = start_job(config)
    error = float((_hidden_gradients(cached) - exact).norm() / exact.norm())
    decoding_speed = statistics.median(_decoding_speed(cached) for _ in range(options.repeats))

    # The plain run gets the cached run's chat template, so that both see the same tokens.
    if template := cached.stage.inputs.text_format.template:
        template_file = options.folder / "chat.jinja"
        template_file.write_text(template.tokenizer.chat_template, encoding="utf-8")
        settings["data.chat_template"] = str(template_file)
    plain = start_job(quickstart(options, settings | {"teacher.path": None}))
    timings = time_in_turns({"cached": cached.step, "plain": plain.step}, options.device, options.repeats)
    metrics = {
        "bytes per target token": cache_bytes / len(exact),
        "hidden-state gradient error, %": 100 * error,
        "decoded tokens/s": decoding_speed,
        "plain step, seconds": timings["plain"].median,
        "cached step / plain step": timings["cached"].ratio_to(timings["plain"]),
    }
    case = f"{config.teacher.path} into {config.model.path}, {len(exact):,} target tokens"
    for name, value in metrics.items():
        yield {"case": case, "name": name, "value": value}
