"""Built-in tasks: seeded generators of rows. A problem's hash decides its split, so the splits are disjoint."""

import hashlib
import random
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.readers.streams import Record
from stillhouse.core.errors import UserError

SIZES = {"train": 10_000, "val": 200, "test": 200}
SPLIT_OF_HASH = ["val", "test", *["train"] * 8]
PATIENCE = 2000  # draws in a row that give nothing new, after which a small task counts as used up
ALPHABETS = {"digits": string.digits, "letters": string.ascii_lowercase}

Problem = tuple[str, dict[str, Any]]  # what makes it the same problem as another, and its row


@dataclass(frozen=True)
class Options:
    symbols: str = "digits"  # letters, integers, or the characters themselves
    min_length: int = 3
    max_length: int = 6
    max_value: int = 99  # of integers


def _below(rng: random.Random, count: int) -> int:
    return int(rng.random() * count)  # random() is the one method whose stream Python keeps fixed


def _length(rng: random.Random, options: Options) -> int:
    return options.min_length + _below(rng, options.max_length - options.min_length + 1)


def _sequence_task(name: str, solve: Callable[[list[Any]], list[Any]]) -> Callable[[random.Random, Options], Problem]:
    def draw(rng: random.Random, options: Options) -> Problem:
        integers = options.symbols == "integers"
        symbols = range(options.max_value + 1) if integers else ALPHABETS.get(options.symbols, options.symbols)
        items = [symbols[_below(rng, len(symbols))] for _ in range(_length(rng, options))]
        question, answer = ((" " if integers else "").join(map(str, side)) for side in (items, solve(items)))
        return question, {"prompt": f"{name} {question}=", "completion": answer}

    return draw


def _sum_task(name: str, sign: str, solve: Callable[[int, int], int]) -> Callable[[random.Random, Options], Problem]:
    def draw(rng: random.Random, options: Options) -> Problem:
        a, b = (int("".join(str(_below(rng, 10)) for _ in range(_length(rng, options)))) for _ in range(2))
        return f"{min(a, b)} {max(a, b)}", {"prompt": f"{name} {a}{sign}{b}=", "completion": str(solve(a, b))}

    return draw


def _countdown(rng: random.Random, options: Options) -> Problem:
    numbers = [1 + _below(rng, options.max_value) for _ in range(_length(rng, options))]
    value, expression, working = numbers[0], str(numbers[0]), []
    for number in numbers[1:]:
        moves = {"+": value + number, "-": value - number, "*": value * number, "/": value / number}
        allowed = [sign for sign, result in moves.items() if sign == "+" or (0 < result < 1000 and result % 1 == 0)]
        sign = allowed[_below(rng, len(allowed))]
        working.append(f"{value} {sign} {number} = {int(moves[sign])}.")
        value, expression = int(moves[sign]), f"{f'({expression})' if working[1:] else expression} {sign} {number}"
    numbers.sort()  # or their order would give the solution away
    prompt = (
        f"Using the numbers {numbers}, each exactly once, and + - * / with brackets, make {value}. "
        "Think inside <think></think>, then give only the expression inside <answer></answer>."
    )
    completion = f"<think>{' '.join(working)}</think>\n<answer>{expression}</answer>"
    return f"{numbers} {value}", {"prompt": prompt, "completion": completion, "nums": numbers, "target": value}


SEQUENCES: dict[str, Callable[[list[Any]], list[Any]]] = {
    "copy": list,
    "reverse": lambda items: items[::-1],
    "sort": sorted,
    "unique": lambda items: list(dict.fromkeys(items)),
    "max": lambda items: [max(items)],
}
LENGTHS = ("min_length", "max_length")
# Each task's generator, the options that it takes, and their defaults.
TASKS: dict[str, tuple[Callable[[random.Random, Options], Problem], tuple[str, ...], Options]] = {
    **{
        name: (_sequence_task(name, solve), (*LENGTHS, "symbols", "max_value"), Options())
        for name, solve in SEQUENCES.items()
    },
    "add": (_sum_task("add", "+", int.__add__), LENGTHS, Options(min_length=1, max_length=3)),
    "multiply": (_sum_task("multiply", "*", int.__mul__), LENGTHS, Options(min_length=1, max_length=2)),
    "countdown": (_countdown, (*LENGTHS, "max_value"), Options(max_length=4, max_value=50)),
}


def _options(source: SourceConfig, allowed: tuple[str, ...], defaults: Options) -> Options:
    given = dict(source.options)
    if "length" in given:
        given = dict.fromkeys(LENGTHS, given.pop("length")) | given
    for name, value in given.items():
        if name not in allowed:
            raise UserError(f"{source.path} has no option {name}. It takes length, {', '.join(allowed)}")
        if not (isinstance(value, str) and value if name == "symbols" else type(value) is int and 0 < value <= 10**6):
            raise UserError(f"{source.path}: the option {name} cannot be {value!r}")
    options = Options(**{item.name: given.get(item.name, getattr(defaults, item.name)) for item in fields(Options)})
    if options.min_length > options.max_length:
        raise UserError(f"{source.path}: min_length={options.min_length} is above max_length={options.max_length}")
    if "max_value" in given and "symbols" in allowed and options.symbols != "integers":
        raise UserError(f"{source.path}: max_value needs symbols: integers")
    return options


def read_task(source: SourceConfig, split: str) -> Iterator[Record]:
    if (name := source.path.removeprefix("task:")) not in TASKS:
        raise UserError(f"data.{split}: there is no {source.path}. The tasks are: {', '.join(TASKS)}")
    draw, allowed, defaults = TASKS[name]
    options, rng = _options(source, allowed, defaults), random.Random(f"{source.seed} {name} {split}")
    seen, misses = set[str](), 0
    while len(seen) < (source.max_samples or SIZES[split]) and misses < PATIENCE:
        problem, row = draw(rng, options)
        own_split = SPLIT_OF_HASH[int.from_bytes(hashlib.sha256(problem.encode()).digest()[:4]) % len(SPLIT_OF_HASH)]
        misses += 1
        if own_split == split and row["prompt"] not in seen:
            seen.add(row["prompt"])
            misses = 0
            yield Record(f"{source.path}, row {len(seen)}", row)
