"""`stillhouse generate`: answers for one prompt, or for a file of them as a training file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stillhouse.core.build.checks import check_length
from stillhouse.core.build.inputs import Inputs, read_inputs
from stillhouse.core.build.models import build_model, join_mesh
from stillhouse.core.build.sizing import Demand, choose_sizes, demand_of, show_decoder_limits
from stillhouse.core.commands.answer_files import (
    add_scores,
    append_rows,
    count_truncated,
    kept_columns,
    rows_written,
    text_row,
)
from stillhouse.core.config.effects import unused_when_sampling
from stillhouse.core.config.schema import Config, SourceConfig
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.messages import prompt_response_row
from stillhouse.core.data.rows.types import NO_TARGET, RowError, Tokens
from stillhouse.core.data.tokens.encoding import encode_history, find_prompt
from stillhouse.core.data.tokens.prompts import Prompt
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.inference.rollout_engine import Completion, RolloutEngine
from stillhouse.core.inference.sampler import LocalEngine
from stillhouse.core.monitoring.console import ProgressDisplay
from stillhouse.core.rewards.completions import CompletionGenerator, score_groups
from stillhouse.core.rewards.functions import Answer, Reward
from stillhouse.core.utils.errors import UserError, on_main_rank
from stillhouse.core.utils.files import claim_file
from stillhouse.core.utils.logging import log
from stillhouse.parallel.mesh import Mesh

BATCHES_PER_ROUND = 2  # a round is written when it ends, and its last answers decode in a batch that is nearly empty
SIZE_KEYS = ("max_batch", "cache_gib")  # of `rollout`; they change no answer


class LoadedModel(NamedTuple):
    engine: RolloutEngine
    mesh: Mesh
    decoded_rows: int  # at once, on each data-parallel rank


@contextmanager
def load_model(inputs: Inputs, demand: Demand) -> Iterator[LoadedModel]:
    weights = inputs.student.weights()
    with join_mesh(inputs) as mesh:
        model = build_model(inputs, mesh)
        limits = choose_sizes(inputs, mesh, model=model, demand=demand).decoder
        assert limits is not None
        show_decoder_limits(limits)
        engine = LocalEngine(Decoder(model, limits))
        engine.update_weights(weights)
        yield LoadedModel(engine, mesh, limits.rows)
        engine.release()


def check_sampling(config: Config) -> None:
    for sentence in unused_when_sampling(config):
        log.warning("%s", sentence)
    rollout = config.rollout
    if rollout.url is not None:
        raise UserError("rollout.url is for training. `stillhouse generate --url` samples from a server")
    needs_sampling = rollout.top_p < 1 or rollout.top_k or rollout.samples_per_prompt > 1
    if needs_sampling and not rollout.temperature:
        raise UserError("--top-p, --top-k and --samples need sampling. Pass a --temperature above 0")


def check_system_prompt(system: str | None, text_format: TextFormat) -> None:
    """Refuses a system prompt that cannot be rendered, and warns of one that the template leaves out."""
    if not system:
        return
    if text_format.template is None:
        raise UserError(
            "--system needs a chat template, and none is in use. Remove it, or pass data.chat_template=FILE"
        )

    def ids_with(text: str) -> list[int]:
        messages = [{"role": "system", "content": text}, {"role": "user", "content": "Hello."}]
        return encode_history(messages, None, text_format)

    try:
        is_left_out = ids_with(system) == ids_with(f"{system} and more")
    except RowError as error:
        raise UserError(f"--system: {error}. Put that text into the prompt instead") from None
    if is_left_out:
        log.warning("--system has no effect: the chat template leaves it out. Put that text into the prompt instead")


def _warn_about_truncation(truncated: int, answers: int, config: Config) -> None:
    if truncated:
        log.warning(
            "%s of %s answers were truncated. Raise --max-new-tokens (%d) or model.max_seq_len (%d)",
            f"{truncated:,}",
            f"{answers:,}",
            config.rollout.max_new_tokens,
            config.model.max_seq_len,
        )


def answer_prompt(config: Config, text: str) -> list[str]:
    check_sampling(config)
    inputs = read_inputs(config, [], "generate")
    if inputs.text_format.tokenizer is None:
        raise UserError(f"{config.model.path} has no tokenizer. Pass model.tokenizer=FOLDER")
    check_system_prompt(config.data.system, inputs.text_format)
    try:
        row = prompt_response_row({"system": config.data.system}, text, None)
        prompt = find_prompt(row, Tokens([], []), None, {}, SourceConfig(), inputs.text_format)
    except RowError as error:
        raise UserError(f"--prompt: {error}") from None
    if len(prompt.ids) >= config.model.max_seq_len:
        raise UserError(f"The prompt has {len(prompt.ids)} tokens. Pass a larger model.max_seq_len")
    samples = config.rollout.samples_per_prompt
    new_tokens = config.rollout.max_new_tokens
    length = min(config.model.max_seq_len, len(prompt.ids) + new_tokens)
    check_length(inputs.student, length)
    with load_model(inputs, Demand(samples, length, new_tokens, is_frequent=True)) as loaded:
        generations = inputs.generator.complete(loaded.engine, [prompt], [(config.run.seed, 0)], samples)
    completions = generations.completions[0]
    _warn_about_truncation(sum(completion.truncated for completion in completions), samples, config)
    return [inputs.generator.text(completion.ids) for completion in completions]


@dataclass(frozen=True)
class _RowMaker:
    """Turns prompts into rows of a training file."""

    engine: RolloutEngine
    generator: CompletionGenerator
    judges: Sequence[Reward]
    dataset: Dataset
    mesh: Mesh
    seed: int
    samples_per_prompt: int

    def rows(self, samples: range) -> list[dict[str, Any]]:
        prompts = [self.dataset.prompt(sample) for sample in samples]
        seeds = [(self.seed, sample) for sample in samples]
        generations = self.generator.complete(self.engine, prompts, seeds, self.samples_per_prompt)
        rows = []
        answers = []
        for sample, prompt, completions in zip(samples, prompts, generations.completions, strict=True):
            for completion in completions:
                answers.append(self.generator.answer(prompt, completion.ids))
                rows.append(self._row(prompt, completion, answers[-1], self._system_of(sample)))
        add_scores(rows, self.judges, score_groups(self.judges, [[answer] for answer in answers], 0, self.mesh))
        return rows

    def _system_of(self, sample: int) -> str | None:
        (part,) = (part for part, span in zip(self.dataset.parts, self.dataset.spans, strict=True) if sample in span)
        return part.source.system

    def _row(self, prompt: Prompt, completion: Completion, answer: Answer, system: str | None) -> dict[str, Any]:
        if prompt.given is None or self.generator.text_format.tokenizer is None:
            row = kept_columns(answer)
            row["input_ids"] = prompt.ids + completion.ids
            row["labels"] = [NO_TARGET] * len(prompt.ids) + completion.ids
        else:
            row = text_row(answer, system)
        if prompt.images:
            row["images"] = [image.path for image in prompt.images]
        row["truncated"] = completion.truncated
        return row


def _settings(inputs: Inputs) -> dict[str, Any]:
    """All that decides the rows. It is kept beside the file, for a later call to compare."""
    config = inputs.config
    return {
        "model": config.model.path,
        "adapter": config.model.lora.path,
        "seed": config.run.seed,
        "data": inputs.datasets["train"].fingerprint(with_prompts=True),
        "checks": inputs.scoring.names,
        **{key: value for key, value in asdict(config.rollout).items() if key not in SIZE_KEYS},
    }


def answer_file(config: Config, output: Path) -> None:
    """Goes on where an earlier call stopped. Each row is seeded by its place, so the result is the same."""
    check_sampling(config)
    inputs = read_inputs(config, ["train"], "generate")
    if inputs.scoring.text_metrics:
        raise UserError("--judge takes reward functions. ROUGE, BLEU and BERTScore belong to `stillhouse eval`")
    dataset = inputs.datasets["train"]
    per_prompt = config.rollout.samples_per_prompt
    demand = demand_of(inputs, "train", len(dataset) * per_prompt, config.rollout.max_new_tokens, is_frequent=True)
    with load_model(inputs, demand) as loaded, claim_file(output, loaded.mesh.host, "--output"):
        mesh = loaded.mesh
        judges = inputs.scoring.metrics
        maker = _RowMaker(loaded.engine, inputs.generator, judges, dataset, mesh, config.run.seed, per_prompt)
        written = on_main_rank(mesh.host, lambda: rows_written(output, _settings(inputs)))
        first_prompt = written // per_prompt
        round_size = max(1, BATCHES_PER_ROUND * loaded.decoded_rows // per_prompt) * mesh.dp_cp.size
        display = ProgressDisplay("prompt", first_prompt, len(dataset)) if mesh.is_main else None
        for start in range(first_prompt, len(dataset), round_size):
            samples = range(start, min(start + round_size, len(dataset)))
            already_written = max(0, written - start * per_prompt)  # a kill may have come within a prompt's rows
            on_main_rank(mesh.host, partial(append_rows, output, maker.rows(samples)[already_written:]))
            if display is not None:
                display.update(samples.stop, "")
        if display is not None:
            display.close()
        truncated = on_main_rank(mesh.host, partial(count_truncated, output))
    log.info("%s has all %s rows", output, f"{len(dataset) * per_prompt:,}")
    _warn_about_truncation(truncated, len(dataset) * per_prompt, config)
