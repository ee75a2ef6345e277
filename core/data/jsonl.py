"""Reads JSON Lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stillhouse.core.errors import UserError
from stillhouse.core.files import read_lines


def read_jsonl(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in read_lines(path):
        if line := line.lstrip("\ufeff").strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}:{number}: not valid JSON ({error}). Each line must be one object") from None
