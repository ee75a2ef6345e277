"""`stillhouse generate`: answers for one prompt, or for a file of them as a training file."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stillhouse.core.checkpoint.pretrained import load_weights
from stillhouse.core.config.schema import Config, SourceConfig
from stillhouse.core.data.prompts import Prompt, find_prompt
from stillhouse.core.data.rows import NO_TARGET, RowError, Tokens, column_name, pair_row
from stillhouse.core.errors import UserError, on_main_rank
from stillhouse.core.files import claim_file, read_json, write_json, writing
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.inference.sampler import Completion
from stillhouse.core.logs import log
from stillhouse.core.rollout.answering import score_groups
from stillhouse.core.rollout.rewards import Answer
from stillhouse.core.setup.sizing import Demand, choose_sizes, demand_of, show_decoder_limits
from stillhouse.core.training.console import ProgressDisplay
from stillhouse.core.training.inputs import Inputs, check_length, read_inputs
from stillhouse.core.training.job import build_model, join_mesh

# Columns that would be trained on in place of the new answer.
REPLACED = {"messages", "conversations", "input_ids", "labels", "attention_mask", "prompt", "completion"}
BATCHES_PER_ROUND = 2  # a round is written when it ends, and its last answers decode in a batch that is nearly empty


@contextmanager
def _loaded(inputs: Inputs, demand: Demand) -> Iterator[Decoder]:
    weights = inputs.student.weights()
    with join_mesh(inputs) as mesh:
        model = build_model(inputs, mesh)
        limits = choose_sizes(inputs, mesh, model=model, demand=demand).decoder
        assert limits is not None
        show_decoder_limits(limits)
        load_weights(model, weights)
        decoder = Decoder(model, limits)
        yield decoder
        decoder.release()


def answer_prompt(config: Config, text: str) -> list[str]:
    inputs = read_inputs(config, [], "generate")
    if inputs.text_format.tokenizer is None:
        raise UserError(f"{config.model.path} has no tokenizer. Pass model.tokenizer=FOLDER")
    try:
        prompt = find_prompt(pair_row({}, text, None), Tokens([], []), None, {}, SourceConfig(), inputs.text_format)
    except RowError as error:
        raise UserError(f"--prompt: {error}") from None
    if len(prompt.ids) >= config.model.max_seq_len:
        raise UserError(f"The prompt has {len(prompt.ids)} tokens. Pass a larger model.max_seq_len")
    samples = config.rollout.samples_per_prompt
    new_tokens = config.rollout.max_new_tokens
    length = min(config.model.max_seq_len, len(prompt.ids) + new_tokens)
    check_length(inputs.student, length)
    with _loaded(inputs, Demand(samples, length, new_tokens, is_frequent=True)) as decoder:
        (completions,), _ = inputs.answerer.complete(decoder, [prompt], [(config.run.seed, 0)], samples)
    return [inputs.answerer.text(completion.ids) for completion in completions]


def _row(inputs: Inputs, prompt: Prompt, done: Completion, answer: Answer) -> dict[str, Any]:
    row = {name: value for name, value in answer.columns.items() if column_name(name) not in REPLACED}
    if prompt.given is None or inputs.text_format.tokenizer is None:
        row |= {"input_ids": prompt.ids + done.ids, "labels": [NO_TARGET] * len(prompt.ids) + done.ids}
    else:
        row |= {"prompt": answer.prompt, "completion": answer.completion}
    row |= {"images": [image.path for image in prompt.images]} if prompt.images else {}
    return row | {"truncated": done.truncated}


def _rows_written(inputs: Inputs, output: Path) -> int:
    """Cuts off a line that a kill left unfinished. Refuses a file that other settings began."""
    config, note = inputs.config, output.with_name(f"{output.name}.settings.json")
    settings: dict[str, Any] = {"model": config.model.path, "adapter": config.model.lora.path, "seed": config.run.seed}
    settings |= {"data": inputs.datasets["train"].fingerprint(True), "checks": inputs.scoring.names}
    settings |= {k: v for k, v in asdict(config.rollout).items() if k not in ("max_batch", "cache_gib")}
    if not output.stat().st_size:
        write_json(note, settings)
    elif not note.exists():
        raise UserError(f"{output} exists, and `stillhouse generate` did not write it. Choose another --output")
    elif key := next((key for key, value in read_json(note).items() if settings.get(key) != value), None):
        raise UserError(f"{output} was begun with another {key}. Give the same settings, or another --output")
    with output.open("rb") as file:
        whole = [len(line) for line in file if line.endswith(b"\n")]
    os.truncate(output, sum(whole))
    return len(whole)


def _answer_rows(inputs: Inputs, decoder: Decoder, samples: range) -> list[dict[str, Any]]:
    config, answerer, checks = inputs.config, inputs.answerer, inputs.scoring.metrics
    prompts, seeds = list(map(inputs.datasets["train"].prompt, samples)), [(config.run.seed, n) for n in samples]
    completions, _ = answerer.complete(decoder, prompts, seeds, config.rollout.samples_per_prompt)
    made = [
        (p, done, answerer.answer(p, done.ids)) for p, own in zip(prompts, completions, strict=True) for done in own
    ]
    scores = score_groups(checks, [[answer] for _, _, answer in made], 0, decoder.model.mesh).tolist()
    judged = ({check.name: v if v == v else None for check, v in zip(checks, own, strict=True)} for own in scores)
    return [_row(inputs, *parts) | verdicts for parts, verdicts in zip(made, judged, strict=True)]


def answer_file(config: Config, output: Path) -> None:
    """Goes on where an earlier call stopped. Each row is seeded by its place, so the result is the same."""
    inputs = read_inputs(config, ["train"], "generate")
    if inputs.scoring.text_metrics:
        raise UserError("--judge takes reward functions. ROUGE, BLEU and BERTScore belong to `stillhouse eval`")
    total, each = len(inputs.datasets["train"]), config.rollout.samples_per_prompt
    demand = demand_of(inputs, "train", total * each, config.rollout.max_new_tokens, is_frequent=True)
    with _loaded(inputs, demand) as decoder, claim_file(output, decoder.model.mesh.host, output, "--output"):
        mesh = decoder.model.mesh
        written = on_main_rank(mesh.host, lambda: _rows_written(inputs, output))
        size = max(1, BATCHES_PER_ROUND * decoder.limits.rows // each) * mesh.dp.size
        display = ProgressDisplay("prompt", written // each, total) if mesh.is_main else None
        for start in range(written // each, total, size):
            samples = range(total)[start : start + size]
            rows = _answer_rows(inputs, decoder, samples)[max(0, written - start * each) :]

            def append(rows: list[dict[str, Any]] = rows) -> None:
                with writing(output), output.open("a", encoding="utf-8") as file:
                    file.writelines(json.dumps(row) + "\n" for row in rows)

            on_main_rank(mesh.host, append)
            if display is not None:
                display.update(samples.stop, "")
        if display is not None:
            display.close()
    log.info("%s has all %s rows", output, f"{total * each:,}")
