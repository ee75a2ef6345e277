"""`episodes.jsonl`: some of each step's rollouts, to read and to train on."""

import json
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from stillhouse.core.data.chat.template import function_of
from stillhouse.core.data.rows.types import Message, text_of
from stillhouse.core.utils.files import writing

EPISODES_FILE = "episodes.jsonl"
STEP_OF_LINE = re.compile(rb'\{"step": (\d+),')

EpisodeRow = dict[str, Any]


def describe_message(message: Message) -> list[str]:
    """Returns a line for a message's words, and one for each of its calls."""
    words = text_of(message)
    lines = [f"{message['role']}: {words}"] if words or not message.get("tool_calls") else []
    for function in map(function_of, message.get("tool_calls") or ()):
        lines.append(f"call: {function.get('name')}({json.dumps(function.get('arguments'), ensure_ascii=False)})")
    return lines


def append_episodes(folder: Path, step: int, rows: Sequence[EpisodeRow]) -> None:
    path = folder / EPISODES_FILE
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps({"step": step} | row, default=str) + "\n" for row in rows)


def _lines_by_step(folder: Path) -> Iterator[tuple[int, bytes]]:
    """Yields the lines unparsed, since the file may be large. One that a kill cut short is left out."""
    if (folder / EPISODES_FILE).exists():
        with (folder / EPISODES_FILE).open("rb") as file:
            for line in file:
                found = STEP_OF_LINE.match(line)
                if line.endswith(b"\n"):
                    yield int(found[1]) if found else 0, line


def first_and_last_episodes(folder: Path, count: int) -> list[EpisodeRow]:
    """Returns up to `count` episodes of the first step that has any, and as many of the last."""
    by_step = (list(lines) for step, lines in groupby(_lines_by_step(folder), key=itemgetter(0)) if step)
    first = next(by_step, [])
    episodes = []
    for lines in (first, *deque(by_step, maxlen=1)):
        rows = [json.loads(line) for _, line in lines]
        episodes += list({row["episode_index"]: row for row in rows}.values())[:count]
    return episodes


def drop_episodes_after(folder: Path, resumed_step: int) -> None:
    """Removes the rows of the steps that are about to be run again."""
    path = folder / EPISODES_FILE
    if path.exists():
        with writing(path):
            os.truncate(path, sum(len(line) for step, line in _lines_by_step(folder) if step <= resumed_step))
