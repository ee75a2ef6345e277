"""`stillhouse generate`: answers for one prompt, or for a file of them as a training file.

The model runs here, on an `Engine`, or on a server that exchanges only text. The file is written and resumed in
the same way for both, from a `_FileJob`.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stillhouse.core.build.checks import check_length
from stillhouse.core.build.engine import SAMPLING_KEYS, Engine
from stillhouse.core.build.fingerprints import code_digest, model_digests
from stillhouse.core.build.inputs import Inputs, read_inputs
from stillhouse.core.build.models import join_mesh
from stillhouse.core.build.parts import StartingWeights
from stillhouse.core.build.sizing import SamplerCapacity, capacity_for
from stillhouse.core.checkpoint.fingerprint import digest_of
from stillhouse.core.commands.generated_rows import OutputRow, episode_row, kept_columns, text_row, with_scores
from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.config.effects import unused_when_sampling
from stillhouse.core.config.schema import Config, SourceConfig
from stillhouse.core.config.validation import changed_keys, resolve
from stillhouse.core.data.rows.messages import prompt_response_row
from stillhouse.core.data.rows.types import NO_TARGET, RowError, text_of
from stillhouse.core.data.tokens.encoding import encode_history, encode_prompt
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.episodes.chat_server import play_on_server
from stillhouse.core.episodes.episode import Episode
from stillhouse.core.episodes.toolbox import Toolbox
from stillhouse.core.evaluation.scoring import Scoring
from stillhouse.core.inference.sampler import LocalEngine
from stillhouse.core.inference.served.chat import (
    ChatPrompt,
    ChatSampler,
    TextCompletion,
    chat_prompt,
    check_source,
    read_chat_prompts,
)
from stillhouse.core.inference.served.client import Address, ServerClient
from stillhouse.core.monitoring.console import ProgressDisplay
from stillhouse.core.rewards.completions import score_groups
from stillhouse.core.rewards.functions import ENVIRONMENTS, Answer, Reward, episode_answer, score_answers
from stillhouse.core.utils.errors import UserError, on_main_rank
from stillhouse.core.utils.files import claim_file, read_json, write_json, writing
from stillhouse.core.utils.logging import log
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import launched_world_size

BATCHES_PER_ROUND = 2  # a round is written when it ends, and its last answers decode in a batch that is nearly empty
SIZE_KEYS = ("max_batch", "cache_gib", "max_concurrent_calls")  # of `rollout`; they change no answer
# A server has no use for the keys under these prefixes, except `SERVED_KEYS`.
LOCAL_PREFIXES = ("model.", "parallel.", "teacher", "rollout.", "run.device", "run.precision")
SERVED_KEYS = {"model.path", *(f"rollout.{key}" for key in (*SAMPLING_KEYS, "timeout_seconds", "max_batch"))}


class _FileJob(NamedTuple):
    """Answers the prompts of `data.train`."""

    prompts: int
    settings: dict[str, Any]  # all that decides the rows. It is kept beside the file, for a later call to compare
    rows_after: Callable[[int], Iterator[list[OutputRow]]]  # given how many are written, it yields the others in order
    ranks: Group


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


def read_text_model(config: Config) -> Inputs:
    """Returns the inputs of a command whose prompts the user types."""
    inputs = read_inputs(config, [], "generate")
    if inputs.text_format.tokenizer is None:
        raise UserError(f"{config.model.path} has no tokenizer. Pass model.tokenizer=FOLDER")
    check_system_prompt(config.data.system, inputs.text_format)
    return inputs


@contextmanager
def open_sampler(inputs: Inputs, capacity: SamplerCapacity) -> Iterator[LocalEngine]:
    """Loads the model into an engine that trains nothing and has no teacher, and yields that engine's sampler."""
    weights = StartingWeights(inputs.student.weights())
    inputs = replace(inputs, teachers=[])
    with join_mesh(inputs) as mesh, Engine.from_inputs(inputs, mesh, weights, capacity=capacity) as engine:
        assert isinstance(engine.parts.sampler, LocalEngine)
        yield engine.parts.sampler


def _judges(scoring: Scoring) -> list[Reward]:
    if scoring.text_metrics:
        raise UserError("--judge takes reward functions. ROUGE, BLEU and BERTScore belong to `stillhouse eval`")
    return scoring.metrics


def _last_turn(episode: Episode) -> TextCompletion:
    if episode.outcome.end != "answer" and not episode.truncated:
        log.warning("The episode ended on %s before the model had answered", episode.outcome.end)
    return TextCompletion(text_of(episode.outcome.messages[-1]), [], episode.truncated)


def _complete_locally(config: Config, text: str) -> list[TextCompletion]:
    inputs = read_text_model(config)
    generator = inputs.generator
    try:
        chat = prompt_response_row({"system": config.data.system}, text, None)
        prompt = replace(encode_prompt(chat, inputs.text_format), columns={"prompt": text}, chat=chat)
    except RowError as error:
        raise UserError(f"--prompt: {error}") from None
    if len(prompt.ids) >= config.model.max_seq_len:
        raise UserError(f"The prompt has {len(prompt.ids)} tokens. Pass a larger model.max_seq_len")
    samples = config.rollout.samples_per_prompt
    length = generator.longest(len(prompt.ids))
    check_length(inputs.student, length)
    with open_sampler(inputs, SamplerCapacity(samples, length, generator.max_new_tokens, is_frequent=True)) as sampler:
        (completions,) = generator.complete(sampler, [prompt], [(config.run.seed, 0)], samples).completions
    return [
        _last_turn(each) if isinstance(each, Episode) else TextCompletion(generator.text(each.ids), [], each.truncated)
        for each in completions
    ]


def _sample_rows(inputs: Inputs, sampler: LocalEngine, judges: list[Reward], samples: range) -> list[OutputRow]:
    """Returns the rows that answer these samples of `data.train`. A prompt that is known only as ids gets ids."""
    dataset = inputs.datasets["train"]
    prompts = [dataset.prompt(sample) for sample in samples]
    seeds = [(inputs.config.run.seed, sample) for sample in samples]
    generations = inputs.generator.complete(sampler, prompts, seeds, inputs.config.rollout.samples_per_prompt)
    groups = inputs.generator.answers(prompts, generations)
    rows = []
    for sample, prompt, completions, answers in zip(samples, prompts, generations.completions, groups, strict=True):
        (source,) = (part.source for part, span in zip(dataset.parts, dataset.spans, strict=True) if sample in span)
        for completion, answer in zip(completions, answers, strict=True):
            if inputs.toolbox is not None:
                row = episode_row(answer, inputs.toolbox)
            elif prompt.given is None or inputs.text_format.tokenizer is None:
                row = kept_columns(answer)
                row["input_ids"] = prompt.ids + completion.ids
                row["labels"] = [NO_TARGET] * len(prompt.ids) + completion.ids
            else:
                row = text_row(answer, source.system)
            if prompt.images:
                row["images"] = [image.path for image in prompt.images]
            rows.append(row | {"truncated": completion.truncated})
    return with_scores(rows, judges, score_groups(judges, groups, 0, sampler.mesh, generations.local_prompts))


def _own_code(config: Config) -> dict[str, str]:
    """Returns digests of the user's functions that decide the rows."""
    rollout = config.rollout
    tools = [*rollout.tools, rollout.environment]
    return {"judge's code": code_digest(config.eval.metrics), "tool's code": code_digest(tools)}


@contextmanager
def _local_job(given: Config) -> Iterator[_FileJob]:
    inputs = read_inputs(given, ["train"], "generate")
    config = inputs.config
    judges = _judges(inputs.scoring)
    dataset = inputs.datasets["train"]
    per_prompt = config.rollout.samples_per_prompt
    settings = {
        "model": config.model.path,
        "adapter": config.model.lora.path,
        "set of weights": model_digests(inputs)["model"],
        "seed": config.run.seed,
        "data": dataset.fingerprint(with_prompts=True),
        "checks": inputs.scoring.names,
        **_own_code(config),
        **{key: value for key, value in asdict(config.rollout).items() if key not in SIZE_KEYS},
    }
    capacity = capacity_for(inputs, "train", len(dataset) * per_prompt, config.rollout.max_new_tokens, is_frequent=True)
    with open_sampler(inputs, capacity) as sampler:
        mesh = sampler.mesh
        round_size = max(1, BATCHES_PER_ROUND * sampler.decoder.limits.rows // per_prompt) * mesh.dp_cp.size

        def rows_after(written: int) -> Iterator[list[OutputRow]]:
            for start in range(written // per_prompt, len(dataset), round_size):
                rows = _sample_rows(inputs, sampler, judges, range(len(dataset))[start : start + round_size])
                already_written = max(0, written - start * per_prompt)  # a kill may come within a prompt's rows
                yield rows[already_written:]

        yield _FileJob(len(dataset), settings, rows_after, mesh.host)


def _as_json(value: Any) -> Any:
    """Returns `value` as it reads back from JSON, where a table's dates and decimals are text."""
    return json.loads(json.dumps(value, default=str))


def _served_config(config: Config) -> Config:
    """Refuses the keys that a server has no use for, and resolves the others."""
    if launched_world_size() > 1:
        raise UserError("With --url the server does the work, so run the command without torchrun")
    for key in changed_keys(config):
        if key.startswith(LOCAL_PREFIXES) and key not in SERVED_KEYS:
            raise UserError(f"{key} is for a model on this machine, and cannot be used with --url. Remove it")
    if not all(isinstance(stop, str) for stop in config.rollout.stop_tokens):
        raise UserError("With --url, rollout.stop_tokens takes text, and no ids")
    return resolve(config)


def _complete_on_server(config: Config, text: str, server: Address) -> list[TextCompletion]:
    data = config.data
    source = SourceConfig(system=data.system, chat_template=data.chat_template)
    source = replace(source, chat_template_kwargs=data.chat_template_kwargs)
    check_source(source)
    try:
        prompt = chat_prompt(prompt_response_row({}, text, None), {"prompt": text}, source, "--prompt")
    except RowError as error:
        raise UserError(f"--prompt: {error}") from None
    with closing(ServerClient(server, config.rollout.timeout_seconds)) as client:
        sampler = ChatSampler(client, config)
        if toolbox := Toolbox.load(config.rollout):
            return list(map(_last_turn, sampler.for_each_sample(partial(play_on_server, toolbox, sampler), [prompt])))
        return list(sampler.for_each_sample(sampler.complete, [prompt]))


def _check_written_prompts(output: Path, prompts: Sequence[ChatPrompt], per_prompt: int) -> None:
    """Compares only the answered prompts, so that the user can fix one that the server refuses and resume."""
    with output.open("rb") as file:
        for row, line in enumerate(file):
            index = row // per_prompt
            if index >= len(prompts) or json.loads(line)["prompt"] != _as_json(prompts[index].given):
                raise UserError(
                    f"{output} was begun with other data: its line {row + 1} answers another prompt. "
                    "Give the same prompts, or another --output"
                )


@contextmanager
def _served_job(config: Config, output: Path, server: Address) -> Iterator[_FileJob]:
    per_prompt = config.rollout.samples_per_prompt
    sources = sources_of(config.data, "train")
    toolbox = Toolbox.load(config.rollout)
    needs_prompt = config.rollout.environment is None
    prompts = [prompt for source in sources for prompt in read_chat_prompts(source, needs_prompt)]
    judges = _judges(Scoring.of(config, toolbox))
    for judge in judges:
        for name in judge.needed_columns:
            is_given = name == ENVIRONMENTS and config.rollout.environment
            if not is_given and all(prompt.columns.get(name) is None for prompt in prompts):
                raise UserError(f"{judge.name} needs the column {name}, which --prompts lacks")
    prompting = ("system", "shots", "shots_from", "chat_template", "chat_template_kwargs")
    settings = {  # the server may move, so its address is left out
        "served model": config.model.path,
        "seed": config.run.seed,
        "checks": [judge.name for judge in judges],
        **_own_code(config),
        **{f"data.{key}": _as_json([getattr(source, key) for source in sources]) for key in prompting},
        **{key: getattr(config.rollout, key) for key in SAMPLING_KEYS if key not in SIZE_KEYS},
    }
    if toolbox is not None:  # an environment may change each prompt, so the written rows cannot be compared with them
        settings["data"] = digest_of(_as_json([prompt.columns for prompt in prompts]))
    with closing(ServerClient(server, config.rollout.timeout_seconds)) as client:
        sampler = ChatSampler(client, config)

        def episodes_after(toolbox: Toolbox, written: int) -> Iterator[list[OutputRow]]:
            episodes = sampler.for_each_sample(partial(play_on_server, toolbox, sampler), prompts, skip=written)
            for index, episode in enumerate(episodes, written):
                answer = episode_answer(episode, _as_json(prompts[index // per_prompt].columns))
                row = episode_row(answer, toolbox) | {"truncated": episode.truncated}
                yield with_scores([_as_json(row)], judges, score_answers(judges, [answer], step=0))

        def rows_after(written: int) -> Iterator[list[OutputRow]]:
            _check_written_prompts(output, prompts, per_prompt)
            for index, completion in enumerate(
                sampler.for_each_sample(sampler.complete, prompts, skip=written), written
            ):
                prompt = prompts[index // per_prompt]
                answer = Answer(prompt.given, completion.text, ids=[], columns=_as_json(prompt.columns))
                row = text_row(answer, prompt.system) | {"truncated": completion.truncated}
                if completion.tool_calls:
                    message = {"role": "assistant", "content": completion.text, "tool_calls": completion.tool_calls}
                    row["completion"] = [message]
                yield with_scores([row], judges, score_answers(judges, [answer], step=0))

        yield _FileJob(len(prompts), settings, partial(episodes_after, toolbox) if toolbox else rows_after, Group())


def _warn_about_truncation(truncated: list[bool], config: Config, server: Address | None) -> None:
    if any(truncated):
        count = f"{sum(truncated):,} of {len(truncated):,}"
        context = "the server's context" if server else f"model.max_seq_len ({config.model.max_seq_len})"
        limits = f"--max-new-tokens ({config.rollout.max_new_tokens}) or {context}"
        log.warning("%s answers were truncated. Raise %s", count, limits)


def answer_prompt(config: Config, text: str, server: Address | None = None) -> list[str]:
    """Returns the answers to one prompt."""
    check_sampling(config)
    if server is None:
        completions = _complete_locally(config, text)
    else:
        completions = _complete_on_server(_served_config(config), text, server)
    _warn_about_truncation([completion.truncated for completion in completions], config, server)
    return [completion.text for completion in completions]


def _resume_file(output: Path, settings: dict[str, Any]) -> int:
    """Returns how many rows are written, and cuts off an unfinished one. Refuses a file that other settings began."""
    settings_file = output.with_name(f"{output.name}.settings.json")
    if not output.stat().st_size:
        write_json(settings_file, settings)
        return 0
    if not settings_file.exists():
        raise UserError(f"{output} exists, and `stillhouse generate` did not write it. Choose another --output")
    for key, value in read_json(settings_file).items():
        if settings.get(key) != value:
            raise UserError(f"{output} was begun with another {key}. Give the same settings, or another --output")
    with output.open("rb") as file:
        line_sizes = [len(line) for line in file if line.endswith(b"\n")]
    os.truncate(output, sum(line_sizes))
    return len(line_sizes)


def _append_rows(output: Path, rows: Sequence[OutputRow]) -> None:
    with writing(output), output.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def answer_file(config: Config, output: Path, server: Address | None = None) -> None:
    """Answers `data.train` into `output`. Each row is seeded by its place, so a resumed call writes the same file."""
    check_sampling(config)
    per_prompt = config.rollout.samples_per_prompt
    opening = _local_job(config) if server is None else _served_job(_served_config(config), output, server)
    with opening as job, claim_file(output, job.ranks, "--output"):
        written = on_main_rank(job.ranks, partial(_resume_file, output, job.settings))
        with closing(ProgressDisplay("prompt", written // per_prompt, job.prompts)) as display:
            for rows in job.rows_after(written):
                on_main_rank(job.ranks, partial(_append_rows, output, rows))
                written += len(rows)
                if written % per_prompt == 0:
                    display.update(written // per_prompt, "")
        if job.ranks.index == 0:
            log.info("%s has all %s rows", output, f"{written:,}")
            with output.open("rb") as file:  # earlier calls may have written a part of it
                _warn_about_truncation([json.loads(line)["truncated"] for line in file], config, server)
