"""A step with a served teacher against one with its cache, where the server takes no time: the cost of our own side."""

import argparse
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import numpy as np
import torch

from stillhouse.core.build.student import open_student
from stillhouse.core.commands.cache import fill_cache
from stillhouse.core.inference.served.client import Address
from stillhouse.core.teacher.data_parallel import ScoreOptions
from stillhouse.core.teacher.served import connect
from stillhouse.core.teacher.view import TeacherSequence
from stillhouse.core.utils.logging import only_warnings
from stillhouse.tools.benchmarks.jobs import (
    StartedRun,
    add_quickstart_arguments,
    quickstart_settings,
    quickstart_with,
    start_job,
)
from stillhouse.tools.benchmarks.measure import median_ratio, time_in_turns


class CannedServer(ThreadingHTTPServer):
    """Stands in for a vLLM server on the loopback address, and takes next to no time to answer.

    Its replies have vLLM's form and size, and made-up scores. Each is made once, which must happen before any timing.
    """

    request_queue_size = 128

    def __init__(self, model: str, tokenizer: Any, vocab: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model = model
        self.tokenizer = tokenizer
        self.vocab = vocab
        self.scores = cache(self._make_scores)
        self.scoring_replies: dict[int, list[bytes]] = {}  # by k

    def reply_to(self, route: str, request: bytes) -> bytes:
        if route == "/v1/models":
            return json.dumps({"data": [{"id": self.model}]}).encode()
        body = json.loads(request)
        if route == "/tokenize":
            return json.dumps({"tokens": self.tokenizer.encode(body["prompt"], verbose=False)}).encode()
        return self.scores(tuple(body["prompt"][0]), body["prompt_logprobs"])

    def _make_scores(self, ids: tuple[int, ...], k: int) -> bytes:
        logprobs = np.log(0.6 / np.arange(1, k + 1) ** 2).astype(np.float32).tolist()
        entries = [{"logprob": value, "rank": rank, "decoded_token": " word"} for rank, value in enumerate(logprobs, 1)]
        positions = [
            {(token + offset) % self.vocab: entry for offset, entry in enumerate(entries)} for token in ids[1:]
        ]
        reply = json.dumps({"choices": [{"prompt_logprobs": [None, *positions]}]}, separators=(",", ":")).encode()
        self.scoring_replies.setdefault(k, []).append(reply)
        return reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: CannedServer

    def do_POST(self) -> None:
        reply = self.server.reply_to(self.path, self.rfile.read(int(self.headers.get("content-length", 0))))
        self.send_response(200)
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def log_message(self, *arguments: Any, **options: Any) -> None:
        """Logs nothing. The base class prints a line for each request."""


@contextmanager
def running(server: CannedServer) -> Iterator[CannedServer]:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_quickstart_arguments(parser, has_teacher=False)
    parser.add_argument("--samples", type=int, default=8, help="in a step (default: 8)")
    parser.add_argument("--top-k", type=int, nargs="+", default=[20, 64], help="default: 20 64")


def _reading_costs(server: CannedServer, run: StartedRun, top_k: int, repeats: int) -> dict[str, float]:
    """Returns the cost of reading replies in the process's CPU time, which also counts the server's thread."""
    inputs = run.stage.inputs
    dataset = inputs.datasets["train"]
    sequences = [TeacherSequence(dataset.ids(sample), dataset.labels(sample)) for sample in range(len(dataset))]
    options = ScoreOptions(top_k, temperature=1.0, vocab_rows=inputs.scored_rows)
    scorer = connect(Address.of_section("teacher", server.url, None), server.model, options, tokenizer=None)
    works = {
        "request and reading, CPU µs per token": lambda: scorer.score(sequences),
        "json.loads alone, CPU µs per token": lambda: list(map(json.loads, server.scoring_replies[top_k])),
    }
    costs: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(repeats):
        for name, work in works.items():
            began = time.process_time()
            work()
            costs[name].append((time.process_time() - began) * 1e6 / int(dataset.lengths.sum()))
    scorer.close()
    return {name: statistics.median(values) for name, values in costs.items()}


def _compare(server: CannedServer, settings: dict[str, Any], device: torch.device, repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        with_cache = quickstart_with(settings | {"teacher.cache": folder})
        fill_cache(with_cache)
        runs = {"served": start_job(quickstart_with(settings)), "cached": start_job(with_cache)}
        cpu_seconds: dict[str, list[float]] = {name: [] for name in runs}

        def step(name: str) -> None:
            began = time.process_time()
            runs[name].step()
            cpu_seconds[name].append(time.process_time() - began)

        works = {"served": lambda: step("served"), "cached": lambda: step("cached")}
        time_in_turns(works, device, 1)  # warms up
        seconds = time_in_turns(works, device, repeats)
    for run in runs.values():
        run.engine.close()
    return {
        "cached step, seconds": statistics.median(seconds["cached"]),
        "served step / cached step": median_ratio(seconds["served"], seconds["cached"]),
        "the same in CPU time": median_ratio(cpu_seconds["served"][1:], cpu_seconds["cached"][1:]),
        **_reading_costs(server, runs["served"], settings["teacher.top_k"], repeats),
    }


def run(arguments: argparse.Namespace, device: torch.device) -> Iterator[dict[str, Any]]:
    settings = quickstart_settings(arguments, device, arguments.samples) | {
        "train.batch_size": arguments.samples,
        "train.steps": arguments.repeats + 2,  # so that each timed step has a next one to ask for
    }
    config = quickstart_with(settings)
    path = config.model.path
    with only_warnings():
        student = open_student(config)
    with only_warnings(), running(CannedServer(path, student.tokenizer, student.model.spec.vocab)) as server:
        settings |= {"teacher.path": path, "teacher.url": server.url}
        rows = [
            {"k": top_k} | _compare(server, settings | {"teacher.top_k": top_k}, device, arguments.repeats)
            for top_k in arguments.top_k
        ]
    return ({"case": f"{path}, {arguments.samples} samples in a step"} | row for row in rows)
