"""The models and the data of one size. Each is written when a case first asks for it."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from stillhouse.tools.benchmarks.suite.corpus import Corpus, train_tokenizer
from stillhouse.tools.benchmarks.suite.models import write_model
from stillhouse.tools.benchmarks.suite.sizes import Size


@dataclass(frozen=True)
class Inputs:
    size: Size
    device: torch.device
    repeats: int
    folder: Path  # for what the cases share
    scratch: Path  # which is emptied after each case

    @cached_property
    def tokenizer(self) -> Any:
        return train_tokenizer(self.size.vocab)

    def _written(self, name: str, write: Callable[[Path], object]) -> str:
        path = self.folder / name
        if not path.exists():
            write(path)
        return str(path)

    def _model(self, name: str, kind: str, size: Size, tokenizer: Any) -> str:
        return self._written(name, partial(write_model, kind=kind, size=size, tokenizer=tokenizer, device=self.device))

    def student(self, kind: str = "qwen3") -> str:
        return self._model(kind, kind, self.size, self.tokenizer)

    def teacher(self, has_own_tokenizer: bool = False) -> str:
        size = self.size._replace(width=self.size.width * 3 // 2)
        if has_own_tokenizer:
            return self._model("teacher-with-own-tokenizer", "qwen3", size, train_tokenizer(size.vocab * 3 // 4))
        return self._model("teacher", "qwen3", size, self.tokenizer)

    def rows(self, count: int, answer_columns: tuple[str, ...] = ("completion",)) -> str:
        """Returns a file of JSON Lines. Each row has a prompt, and an answer in each of those columns."""

        def write(path: Path) -> None:
            corpus = Corpus(self.tokenizer, self.size.length)
            path.write_text("".join(json.dumps(corpus.row(answer_columns)) + "\n" for _ in range(count)))

        return self._written("-".join([str(count), *answer_columns]) + ".jsonl", write)

    def new_path(self) -> Path:
        """Returns a path at which nothing is yet."""
        return Path(tempfile.mkdtemp(dir=self.scratch)) / "output"
