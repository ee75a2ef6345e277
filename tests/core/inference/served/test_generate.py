import json

import pytest
import torch

from stillhouse.core.inference.served.chat import TextCompletion, _read_reply
from tests.support.commands import command
from tests.support.loopback import Loopback
from tests.support.oracle import load_reference
from tests.support.tiny import make_tokenizer

CHAT = "/v1/chat/completions"
ROWS = [{"prompt": f"{number}+1=", "response": str(number + 1), "topic": "sums"} for number in range(4)]
ROWS.append({"messages": [{"role": "system", "content": "own"}, {"role": "user", "content": "hi"}]})


@pytest.fixture
def server(zoo):
    with Loopback(zoo(), name="big-model", faulty_route=CHAT) as server:
        yield server


def generate(server, *arguments):
    command("generate", "big-model", "--url", server.url, "--max-new-tokens", 4, *arguments)


def error_of(capsys, server, *arguments):
    with pytest.raises(SystemExit):
        generate(server, *arguments)
    return capsys.readouterr().err


def test_a_greedy_answer_is_the_models_whatever_the_servers_defaults(server, capsys):
    server.generation_defaults = {"temperature": 2.0}
    generate(server, "--prompt", "hello", "--system", "short")
    messages, tokenizer = (
        [{"role": "system", "content": "short"}, {"role": "user", "content": "hello"}],
        make_tokenizer(),
    )
    ids = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]])
    expected = load_reference(server.root).generate(ids, do_sample=False, max_new_tokens=4)[0, ids.shape[1] :]
    assert capsys.readouterr().out == tokenizer.decode(expected, skip_special_tokens=True) + "\n"
    assert server.bodies(CHAT)[0]["top_k"] == 0 and server.bodies(CHAT)[0]["repetition_penalty"] == 1

    server.owner = "a-provider"  # which would refuse fields that OpenAI does not define
    generate(server, "--prompt", "hello", "data.chat_template=none")
    (body,) = server.bodies()
    assert body["prompt"] == "hello" and set(body) == {"model", "prompt", "max_tokens", "temperature", "top_p", "seed"}


def test_a_file_resumes_through_faults_and_trains(server, bench, capsys, monkeypatch):
    server.key = "open-sesame"
    monkeypatch.setenv("DOOR", server.key)
    whole, broken = bench.folder / "whole.jsonl", bench.folder / "broken.jsonl"
    options = ["--api-key-env", "DOOR", "--temperature", 1, "--samples", 2, "--system", "s", "--judge", "exact_match"]
    prompts = ["--prompts", bench.file(ROWS)]
    server.faults = [*server.overtaken(), 503, "cut", "abort", "short"]
    generate(server, *options, *prompts, "--output", whole)
    rows = list(map(json.loads, whole.read_text().splitlines()))
    assert [row["prompt"] for row in rows[::2]] == [*(row["prompt"] for row in ROWS[:4]), ROWS[4]["messages"]]
    assert rows[0] | {"system": "s", "topic": "sums", "reference": "1", "exact_match": 0, "truncated": True} == rows[0]
    assert rows[0]["completion"] != rows[1]["completion"] and rows[-1]["completion"][0]["role"] == "assistant"

    server.faults = [None] * 3 + [400]
    faulty = ["--prompts", bench.file([*ROWS[:2], {"prompt": "to be mended"}])]
    message = error_of(capsys, server, *options, *faulty, "--output", broken, "rollout.max_batch=1")
    assert "status 400" in message and ".jsonl:2" in message and server.key not in message
    with broken.open("a") as file:
        file.write('{"cut by a kill')
    server.requests.clear()
    assert "another seed" in error_of(capsys, server, *options, *prompts, "--output", broken, "--seed", 9)
    assert "other data" in error_of(capsys, server, *options, "--prompts", bench.file(ROWS[1:]), "--output", broken)
    generate(server, *options, *prompts, "--output", broken)
    assert broken.read_text() == whole.read_text() and len(server.bodies(CHAT)) == 7
    assert not any(server.key in path.read_text() for path in bench.folder.glob("*.json*"))
    assert (bench.train({"data.train": whole, "train.steps": 1}) / "final").is_dir()


def test_what_needs_a_local_model_is_refused(server, bench, capsys):
    output = ["--output", bench.folder / "out.jsonl"]
    assert "parallel.tp is for a model on" in error_of(capsys, server, "--prompt", "a", "parallel.tp=2")
    assert "data.cut cannot" in error_of(capsys, server, "--prompts", bench.file(ROWS), *output, "data.cut=random")
    assert "not plain text or ids" in error_of(capsys, server, "--prompts", bench.file([{"text": "a"}]), *output)
    assert not server.requests


@pytest.mark.parametrize(
    ("message", "finish", "expected"),
    [
        ({"content": "4", "reasoning": "2+2"}, "stop", TextCompletion("<think>\n2+2\n</think>\n\n4", [], False)),
        ({"content": None, "reasoning_content": "2+"}, "length", TextCompletion("<think>\n2+", [], True)),
        ({"content": None, "tool_calls": [{"id": "a"}]}, "tool_calls", TextCompletion("", [{"id": "a"}], False)),
    ],
)
def test_reasoning_and_calls_are_kept(message, finish, expected):
    reply = {"choices": [{"index": 0, "message": message, "finish_reason": finish}]}
    assert _read_reply(json.dumps(reply).encode()) == expected
