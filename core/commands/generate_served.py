"""`stillhouse generate --url`: answers from any OpenAI-compatible server. Only text goes there and back."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from stillhouse.core.commands.answer_files import (
    OutputRow,
    add_scores,
    append_rows,
    count_truncated,
    rows_written,
    text_row,
)
from stillhouse.core.commands.generate import check_sampling
from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.config.schema import Config, SourceConfig
from stillhouse.core.config.settings import AUTO
from stillhouse.core.config.validation import changed_keys, resolve
from stillhouse.core.data.rows.messages import prompt_response_row
from stillhouse.core.data.rows.types import RowError, text_of
from stillhouse.core.evaluation.scoring import Scoring
from stillhouse.core.inference.served.chat import Question, check_source, question_of, read_questions
from stillhouse.core.inference.served.client import (
    Address,
    RefusedError,
    ServerClient,
    find_model,
    list_models,
    names_of,
)
from stillhouse.core.inference.served.sampling import NO_OTHER_RULES, NO_PENALTIES, finished_choices, request_seed
from stillhouse.core.monitoring.console import ProgressDisplay
from stillhouse.core.rewards.functions import Answer, Reward, score_answers
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.files import claim_file
from stillhouse.core.utils.logging import log
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import launched_world_size

REQUESTS_AT_ONCE = 32
# These take more fields than OpenAI defines, and have defaults of their own for them. Others may refuse such fields.
EXTENDED_SERVERS = ("vllm", "llamacpp")
SAMPLING_KEYS = ("max_new_tokens", "temperature", "top_p", "top_k", "stop_tokens", "samples_per_prompt")  # of `rollout`
LOCAL_SECTIONS = ("model.", "parallel.", "teacher", "rollout.", "run.device", "run.precision")
USED_KEYS = {
    "model.path",
    "rollout.timeout_seconds",
    "rollout.max_batch",
    *(f"rollout.{key}" for key in SAMPLING_KEYS),
}


class Reply(NamedTuple):
    text: str
    tool_calls: list[Any]
    truncated: bool


def _read_reply(reply: bytes) -> Reply:
    (choice,) = finished_choices(reply, count=1)
    is_truncated = choice["finish_reason"] not in ("stop", "tool_calls", None)  # by its length, or by a filter
    if "message" not in choice:
        return Reply(choice["text"], [], is_truncated)
    message = choice["message"]
    text = message.get("content") or ""
    # A server with a reasoning parser has taken apart what the model wrote.
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        is_still_reasoning = is_truncated and not text
        text = f"<think>\n{reasoning.strip()}" + ("" if is_still_reasoning else f"\n</think>\n\n{text.lstrip()}")
    return Reply(text, message.get("tool_calls") or [], is_truncated)


@dataclass(frozen=True)
class _Asker:
    client: ServerClient
    fields: dict[str, Any]  # those that every request has
    seed: int
    samples_per_prompt: int
    at_once: int

    def replies(self, questions: Sequence[Question], first_row: int = 0) -> Iterator[Reply]:
        """One for each row of the output. Each is a request: given `n`, llama.cpp seeds all its choices alike."""

        def ask(row: int) -> Reply:
            index, number = divmod(row, self.samples_per_prompt)
            return self._ask(questions[index], request_seed((self.seed, index, number)))

        return self.client.in_parallel(ask, range(first_row, len(questions) * self.samples_per_prompt), self.at_once)

    def _ask(self, question: Question, seed: int) -> Reply:
        chat = question.chat
        body = self.fields | {"seed": seed}
        if question.is_chat:
            route = "chat/completions"
            optional = {"tools": chat.tools, "chat_template_kwargs": chat.template_variables}
            body |= {"messages": chat.messages} | {name: value for name, value in optional.items() if value}
        else:
            route = "completions"
            body["prompt"] = text_of(chat.messages[0])
        try:
            return self.client.request(f"{self.client.address.api}/{route}", body, _read_reply)
        except RefusedError as error:
            raise RefusedError(f"{error}. That was for {question.where}") from None


def _checked(config: Config) -> Config:
    check_sampling(config)
    if launched_world_size() > 1:
        raise UserError("With --url the server does the work, so run the command without torchrun")
    for key in changed_keys(config):
        if key.startswith(LOCAL_SECTIONS) and key not in USED_KEYS:
            raise UserError(f"{key} is for a model on this machine, and cannot be used with --url. Remove it")
    if not all(isinstance(stop, str) for stop in config.rollout.stop_tokens):
        raise UserError("With --url, rollout.stop_tokens takes text, and no ids")
    return resolve(config)


def _connect(address: Address, config: Config) -> _Asker:
    rollout = config.rollout
    client = ServerClient(address, rollout.timeout_seconds)
    try:
        models = list_models(client)
    except RefusedError as error:
        if error.status not in (404, 405):  # a provider need not list its models
            raise
        models = []
    model = find_model(models, config.model.path)
    if models and model is None:  # llama.cpp answers under any name
        log.warning("%s lists %s, and not %s", client.name, names_of(models, client), config.model.path)
    fields = {
        "model": model.name if model else config.model.path,
        "max_tokens": rollout.max_new_tokens,
        "temperature": rollout.temperature,
        "top_p": rollout.top_p,
    }
    if any(listed.owner in EXTENDED_SERVERS for listed in models):
        fields |= {"top_k": rollout.top_k} | NO_PENALTIES | NO_OTHER_RULES
    elif rollout.top_k:
        fields["top_k"] = rollout.top_k
    if rollout.stop_tokens:
        fields["stop"] = rollout.stop_tokens
    at_once = REQUESTS_AT_ONCE if rollout.max_batch == AUTO else rollout.max_batch
    return _Asker(client, fields, config.run.seed, rollout.samples_per_prompt, at_once)


def _warn_about_truncation(truncated: int, answers: int) -> None:
    if truncated:
        count = f"{truncated:,} of {answers:,}"
        log.warning("%s answers were truncated. Raise --max-new-tokens, or the server's context", count)


def answer_prompt(address: Address, config: Config, text: str) -> list[str]:
    config = _checked(config)
    data = config.data
    source = SourceConfig(system=data.system, chat_template=data.chat_template)
    source = replace(source, chat_template_kwargs=data.chat_template_kwargs)
    check_source(source)
    try:
        question = question_of(prompt_response_row({}, text, None), {}, source, "--prompt")
    except RowError as error:
        raise UserError(f"--prompt: {error}") from None
    asker = _connect(address, config)
    with closing(asker.client):
        replies = list(asker.replies([question]))
    _warn_about_truncation(sum(reply.truncated for reply in replies), len(replies))
    return [reply.text for reply in replies]


def _judges(config: Config, questions: Sequence[Question]) -> list[Reward]:
    scoring = Scoring.of(config)
    if scoring.text_metrics:
        raise UserError("--judge takes reward functions. ROUGE, BLEU and BERTScore belong to `stillhouse eval`")
    for judge in scoring.metrics:
        for name in judge.needed_columns:
            if all(question.columns.get(name) is None for question in questions):
                raise UserError(f"{judge.name} needs the column {name}, which --prompts lacks")
    return scoring.metrics


def _as_json(value: Any) -> Any:
    """A table's dates and decimals become text."""
    return json.loads(json.dumps(value, default=str))


def _row(question: Question, reply: Reply, judges: Sequence[Reward]) -> OutputRow:
    answer = Answer(question.given, reply.text, ids=[], columns=_as_json(question.columns))
    row = text_row(answer, question.system)
    if reply.tool_calls:
        row["completion"] = [{"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}]
    row["truncated"] = reply.truncated
    add_scores([row], judges, score_answers(judges, [answer], step=0))
    return row


def _settings(config: Config, sources: Sequence[SourceConfig], judges: Sequence[Reward]) -> dict[str, Any]:
    """All that decides the rows, but for the prompts. The server may move, so its address is not among them."""
    rollout = asdict(config.rollout)
    prompting = ("system", "shots", "shots_from", "chat_template", "chat_template_kwargs")
    return {
        "served model": config.model.path,
        "seed": config.run.seed,
        "checks": [judge.name for judge in judges],
        **{f"data.{key}": _as_json([getattr(source, key) for source in sources]) for key in prompting},
        **{key: rollout[key] for key in SAMPLING_KEYS},
    }


def _check_written_prompts(output: Path, questions: Sequence[Question], per_prompt: int) -> None:
    """Prompts that are still to come may have changed. So one that the server refuses can be mended, at no loss."""
    with output.open("rb") as file:
        for row, line in enumerate(file):
            index = row // per_prompt
            if index >= len(questions) or json.loads(line)["prompt"] != _as_json(questions[index].given):
                raise UserError(
                    f"{output} was begun with other data: its line {row + 1} answers another prompt. "
                    "Give the same prompts, or another --output"
                )


def answer_file(address: Address, config: Config, output: Path) -> None:
    """Goes on where an earlier call stopped. Rows are written in order, each as soon as it can be."""
    config = _checked(config)
    sources = sources_of(config.data, "train")
    questions = [question for source in sources for question in read_questions(source)]
    judges = _judges(config, questions)
    per_prompt = config.rollout.samples_per_prompt
    total = len(questions) * per_prompt
    asker = _connect(address, config)
    with closing(asker.client), claim_file(output, Group(), "--output"):
        written = rows_written(output, _settings(config, sources, judges))
        _check_written_prompts(output, questions, per_prompt)
        with closing(ProgressDisplay("prompt", written // per_prompt, len(questions))) as display:
            for row, reply in enumerate(asker.replies(questions, written), written):
                append_rows(output, [_row(questions[row // per_prompt], reply, judges)])
                if (row + 1) % per_prompt == 0:
                    display.update((row + 1) // per_prompt, "")
        truncated = count_truncated(output)
    log.info("%s has all %s rows", output, f"{total:,}")
    _warn_about_truncation(truncated, total)
