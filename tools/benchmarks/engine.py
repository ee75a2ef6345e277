"""A step of a Python script's own loop, beside that of `stillhouse train`, on the same samples."""

import argparse
import math

from stillhouse.core.api import Engine, Model, Teacher, open_mesh, read_samples
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.config.schema import Config
from stillhouse.tools.benchmarks.harness import Options, Row, Rows, time_in_turns
from stillhouse.tools.benchmarks.jobs import add_quickstart_arguments, quickstart, start_job

REPEATS = 9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_quickstart_arguments(parser, "model", "teacher", "data")
    parser.add_argument("--batch-size", type=int, default=8, help="samples in a step (default: 8)")


def _compare(config: Config, options: Options) -> Row:
    """Times both loops. The data is one batch, so that every round has the same work."""
    started = start_job(config)
    with started.engine, open_mesh(device=options.device.type) as mesh:
        student = Model.from_pretrained(config.model.path, mesh, max_seq_len=config.model.max_seq_len)
        teacher = None
        if config.teacher.path is not None:
            teacher = Teacher.from_pretrained(config.teacher.path, mesh, cache=config.teacher.cache)
        samples = read_samples(config.data.train, student, teacher, max_samples=config.data.max_samples)
        engine = Engine(student, teacher)

        def own_step() -> float:
            loss = engine.forward_backward(samples).metrics["loss"]
            engine.optim_step(lr=config.optim.lr)
            return loss

        works = {"own": own_step, "command": lambda: started.step()["loss"]}
        own, command = time_in_turns(works, options.device, options.repeats).values()
    if not math.isclose(own.results[0], command.results[0], rel_tol=1e-3):
        raise RuntimeError(f"The loops do not do the same work: their losses are {own.results} and {command.results}")
    return {
        "tokens": sum(len(sample.input_ids) for sample in samples),
        "command, seconds": command.median,
        "own loop, seconds": own.median,
        "own loop / command": own.ratio_to(command),
    }


def run(options: Options) -> Rows:
    settings = {"data.max_samples": options.batch_size, "train.batch_size": options.batch_size}
    configs = {
        "fine-tuning": quickstart(options, settings | {"teacher.path": None}),
        "live teacher": quickstart(options, settings),
        "cached teacher": quickstart(options, settings | {"teacher.cache": str(options.folder)}),
    }
    fill_cache(configs["cached teacher"])
    for name, config in configs.items():
        case = f"{config.model.path}, {options.batch_size} samples in a step"
        yield {"case": case, "name": name, **_compare(config, options)}
