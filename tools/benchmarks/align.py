"""Speed of `teacher.align=bytes` on one core: from a stored sample to the teacher's tokens, and its top-k back."""

import argparse
import statistics
from typing import NamedTuple

import numpy as np
import torch

from stillhouse.core.build.teacher_views import ModelVocabulary, open_view
from stillhouse.core.checkpoint.hf.folders import find_folder
from stillhouse.core.config.schema import TeacherConfig
from stillhouse.core.data.dataset import Dataset, load_datasets
from stillhouse.core.data.tokens.text_format import choose_format
from stillhouse.core.data.tokens.tokenizer import load_tokenizer
from stillhouse.core.teacher.view import SequenceScores, StudentSample, TeacherSequence, View
from stillhouse.core.utils.errors import UserError
from stillhouse.kernels.head.topk import TopK
from stillhouse.tools.benchmarks.harness import Options, Rows, Timing
from stillhouse.tools.benchmarks.jobs import add_quickstart_arguments, quickstart

DEVICES = ["cpu"]
TAIL = 0.05
STEP_SAMPLES = 32  # as in a run, a step's samples are read, then scored, then mapped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="distilbert/distilgpt2", help="only its tokenizer is used")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="likewise")
    add_quickstart_arguments(parser, "data")
    parser.add_argument("--samples", type=int, default=500, help="the first so many (default: 500)")
    parser.add_argument("--top-k", type=int, nargs="+", default=[20, 64])


def _vocabulary(name: str, option: str) -> ModelVocabulary:
    tokenizer = load_tokenizer(find_folder(name, None, option).path, trust_remote_code=False)
    if tokenizer is None:
        raise UserError(f"{option}: {name} has no tokenizer")
    return ModelVocabulary(tokenizer, stop_ids=[], rows=len(tokenizer))


def _made_up_scores(sequence: TeacherSequence, rows: int, k: int, rng: np.random.Generator) -> SequenceScores:
    """Returns the real token first, then others from all over the vocabulary, which is the hardest case."""
    real_ids = sequence.labels[sequence.targets]
    steps = rng.integers(1, max(2, rows // k), (len(real_ids), k))
    steps[:, 0] = real_ids
    zipf = 1 / np.arange(1, k + 1)
    logprobs = torch.tensor(np.log((1 - TAIL) * zipf / zipf.sum()), dtype=torch.float32).repeat(len(real_ids), 1)
    tail_logprob = torch.full((len(real_ids),), np.log(TAIL))
    return SequenceScores(TopK(torch.from_numpy(steps.cumsum(1) % rows), logprobs, tail_logprob), logprobs[:, 0])


class _Pass(NamedTuple):
    seconds: float
    mapping_seconds: float  # of those
    mapped_targets: int


def _one_pass(view: View, dataset: Dataset, teacher_rows: int, k: int, seed: int) -> _Pass:
    """Times one pass in CPU seconds over all threads, which do not depend on what else the machine does."""
    rng = np.random.default_rng(seed)
    reading = Timing()
    mapping = Timing()
    mapped_targets = 0
    indices = np.flatnonzero(dataset.target_counts).tolist()
    for start in range(0, len(indices), STEP_SAMPLES):
        with reading.round(torch.device("cpu")):
            readings = [
                view.read(StudentSample(dataset.ids(index), dataset.labels(index), row=dataset.row(index)))
                for index in indices[start : start + STEP_SAMPLES]
            ]
        all_scores = [_made_up_scores(each.sequence, teacher_rows, k, rng) for each in readings]
        with mapping.round(torch.device("cpu")):
            mapped = [each.to_student(scores) for each, scores in zip(readings, all_scores, strict=True)]
        mapped_targets += sum(int(scores.metrics["aligned_positions"].sum()) for scores in mapped)
    return _Pass(sum(reading.cpu_seconds + mapping.cpu_seconds), sum(mapping.cpu_seconds), mapped_targets)


def run(options: Options) -> Rows:
    torch.set_num_threads(1)  # idle threads would spin, and count
    student = _vocabulary(options.model, "--model")
    teacher = _vocabulary(options.teacher, "--teacher")
    config = quickstart(options, {"data.max_samples": options.samples})
    text_format = choose_format(student.tokenizer, None, config.data)
    dataset = load_datasets(config, ["train"], text_format, student.rows, prompt_only=False, keeps_rows=True)["train"]
    targets = int(dataset.target_counts.sum())
    for k in options.top_k:
        view = open_view(TeacherConfig(align="bytes"), student, teacher, is_aligned=True)
        assert view is not None
        # The first pass also builds the view's tables.
        first, *later = (_one_pass(view, dataset, teacher.rows, k, seed) for seed in range(1 + options.repeats))
        seconds = statistics.median(each.seconds for each in later)
        yield {
            "case": f"{options.teacher} onto {options.model}",
            "top_k": k,
            "targets": targets,
            "aligned_positions": first.mapped_targets / targets,
            "first_pass_seconds": first.seconds,
            "tokens_per_second": int(dataset.lengths.sum()) / seconds,
            "targets_per_second": targets / seconds,
            "mapping_targets_per_second": targets / statistics.median(each.mapping_seconds for each in later),
        }
