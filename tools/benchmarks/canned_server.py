"""A stand-in for a vLLM server on the loopback address, which takes next to no time to answer."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import numpy as np


class CannedServer(ThreadingHTTPServer):
    """Its replies have vLLM's form and size, and made-up scores. Each is made once, which must be before any timing."""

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
        """It would print a line for each request."""


@contextmanager
def running(server: CannedServer) -> Iterator[CannedServer]:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()
