"""The cases that time a whole command, imports and all, beside a script that does the same with transformers."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from stillhouse.core.config.loading import make_config
from stillhouse.core.pruning.record import RECORD_FILE
from stillhouse.core.teacher.cache.reading import CachedTeacher
from stillhouse.tools import convert
from stillhouse.tools.benchmarks.jobs import start_job
from stillhouse.tools.benchmarks.suite import hooks
from stillhouse.tools.benchmarks.suite.inputs import CaseInputs, write_adapter
from stillhouse.tools.benchmarks.suite.timing import OURS, Case, Command, time_commands

CLI = "stillhouse.tools.cli"
SCRIPTS = "stillhouse.tools.benchmarks.suite.scripts.commands"
SCRIPT = "transformers script"


def _script(name: str, result: Callable[[Path, str], Any], **options: Any) -> Command:
    """Returns the command that calls a function of `scripts/commands.py`, with `options` and an `output`."""
    return Command(lambda output: [SCRIPTS, name, json.dumps(options | {"output": str(output)})], result)


def _reading(inputs: CaseInputs, model: str, data: str) -> dict[str, Any]:
    """Returns the options of a script that passes data through a model."""
    return {"model": model, "data": data, "device": inputs.device.type, "batch_tokens": inputs.size.peer_tokens}


def _config_file(inputs: CaseInputs, **sections: dict[str, Any]) -> Path:
    path = inputs.new_path().with_suffix(".yaml")
    path.write_text(json.dumps({"run": {"device": inputs.device.type}} | sections))  # JSON is YAML
    return path


def _printed_number(output: Path, last_line: str) -> list[float]:
    return [float(last_line)]


def _launch(inputs: CaseInputs) -> dict[str, Command]:
    """Returns commands that train, and end themselves after step 1."""
    rows = inputs.rows(inputs.size.launch_rows)
    batch_size = inputs.size.batch_size
    config = _config_file(
        inputs,
        model={"path": inputs.student()},
        data={"train": rows, "shuffle": False},
        train={"batch_size": batch_size, "callbacks": [f"{hooks.__name__}:exit_after_step"]},
    )
    return {
        OURS: Command(lambda output: [CLI, "train", config, f"run.dir={output}"], _printed_number),
        SCRIPT: _script("launch", _printed_number, batch_size=batch_size, **_reading(inputs, inputs.student(), rows)),
    }


def _cache(inputs: CaseInputs) -> dict[str, Command]:
    """Returns commands that fill a cache. Their result is the sum of the likeliest tokens' log-probabilities."""
    rows = inputs.rows(inputs.size.rows)
    teacher = {"path": inputs.teacher(), "min_prob": 0}
    config = _config_file(inputs, model={"path": inputs.student()}, teacher=teacher, data={"train": rows})

    def read_cache(output: Path, last_line: str) -> list[float]:
        settings = {"teacher.cache": str(output), "data.store_dir": str(inputs.new_path()), "optim.name": "none"}
        started = start_job(make_config(settings, base=str(config)))
        dataset = started.stage.inputs.datasets["train"]
        cached = started.engine.parts.batches.teachers[""]
        assert isinstance(cached, CachedTeacher)
        return [sum(float(top.logprobs[:, 0].sum()) for top in cached.decode(dataset, range(len(dataset))))]

    def read_file(output: Path, last_line: str) -> list[float]:
        return [sum(float(tensor[:, 0].sum()) for name, tensor in load_file(output).items() if "logprobs" in name)]

    return {
        OURS: Command(lambda output: [CLI, "cache", config, f"teacher.cache={output}"], read_cache),
        SCRIPT: _script("cache", read_file, **_reading(inputs, inputs.teacher(), rows)),
    }


def _generate(inputs: CaseInputs) -> dict[str, Command]:
    """Returns commands that decode greedily. In bf16 a random model's answers soon differ, so only a word compares."""
    size = inputs.size
    rows = inputs.rows(size.rows, answer_columns=())
    compared_words = size.new_tokens if inputs.device.type == "cpu" else 1

    def answers(output: Path, last_line: str) -> list[list[str]]:
        completions = [json.loads(line)["completion"] for line in output.read_text().splitlines()]
        return [completion[0]["content"].split()[:compared_words] for completion in completions]

    ours = [CLI, "generate", inputs.student(), f"run.device={inputs.device.type}", "--prompts", rows]
    options = {"model": inputs.student(), "data": rows, "device": inputs.device.type, "new_tokens": size.new_tokens}
    return {
        OURS: Command(lambda output: [*ours, "--max-new-tokens", size.new_tokens, "--output", output], answers),
        "transformers' generate": _script("generate", answers, **options),
    }


def _share_that_differs(ours: list[Any], theirs: list[Any]) -> float:
    return sum(our != their for our, their in zip(ours, theirs, strict=True)) / len(ours)


def _eval(inputs: CaseInputs) -> dict[str, Command]:
    rows = inputs.rows(inputs.size.rows)
    config = _config_file(inputs, model={"path": inputs.student()}, data={"val": rows})

    def loss(output: Path, last_line: str) -> list[float]:
        return [json.loads(last_line)["val_loss"]]

    return {
        OURS: Command(lambda output: [CLI, "eval", config], loss),
        SCRIPT: _script("evaluate", loss, **_reading(inputs, inputs.student(), rows)),
    }


def _prune(inputs: CaseInputs) -> dict[str, Command]:
    """Returns commands that drop a layer, halve each MLP, and measure the KL on the last quarter of the rows."""
    size = inputs.size
    rows = inputs.rows(size.rows)
    cut = {"layers": size.layers - 1, "mlp_width": size.width * 3 // 2, "samples": size.rows * 3 // 4}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (cut | {"held_out": size.rows // 4}).items()]
    arguments = [f"run.device={inputs.device.type}", "--data", rows, *flags]

    def recorded_kl(output: Path, last_line: str) -> list[float]:
        return [json.loads((output / RECORD_FILE).read_text())["kl"]]

    return {
        OURS: Command(lambda output: [CLI, "prune", inputs.student(), output, *arguments], recorded_kl),
        SCRIPT: _script("prune", _printed_number, **cut, **_reading(inputs, inputs.student(), rows)),
    }


def _weights(output: Path, last_line: str) -> dict[str, Tensor]:
    return load_file(output / "model.safetensors")


def _largest_gap(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> float:
    if ours.keys() != theirs.keys():
        return float("inf")
    return max(float((weight.float() - theirs[name]).norm() / weight.float().norm()) for name, weight in ours.items())


def _convert(inputs: CaseInputs) -> dict[str, Command]:
    """Returns commands that export the same weights in bf16, each from its own kind of checkpoint."""
    checkpoint = inputs.new_path()
    convert.main(["from-hf", inputs.teacher(), str(checkpoint)])
    return {
        OURS: Command(lambda output: [CLI, "convert", "to-hf", checkpoint, output, "--dtype", "bf16"], _weights),
        SCRIPT: _script("convert", _weights, model=inputs.teacher()),
    }


def _merge(inputs: CaseInputs) -> dict[str, Command]:
    adapter = inputs.new_path()
    write_adapter(adapter, inputs.teacher())
    ours = [CLI, "convert", "to-hf", "--merge", "--dtype", "bf16", adapter]
    return {
        OURS: Command(lambda output: [*ours, output], _weights),
        "PEFT script": _script("convert", _weights, model=inputs.teacher(), adapter=str(adapter)),
    }


def _case(commands: Callable[[CaseInputs], dict[str, Command]], compared: str, **options: Any) -> Case:
    return Case(lambda inputs, workers: time_commands(commands(inputs), inputs), compared, **options)


_case_of_weights = partial(_case, compared="weights", gap=_largest_gap)
COMMAND_CASES = {
    "launch": _case(_launch, "first loss"),
    "cache": _case(_cache, "log-probabilities", tolerance={"cpu": 1e-3, "cuda": 3e-2}),  # the cache rounds its scores
    "generate": _case(_generate, "answers", tolerance={"cpu": 0.05, "cuda": 0.25}, gap=_share_that_differs),
    "eval": _case(_eval, "loss"),
    "prune": _case(_prune, "held-out KL", tolerance={"cpu": 1e-3, "cuda": 0.1}),
    "convert": _case_of_weights(_convert, tolerance={"cpu": 0.0, "cuda": 0.0}),
    "merge": _case_of_weights(_merge, needs=("peft",)),
}
