"""Built-in tasks: seeded generators of rows. A problem's hash decides its split, so the splits are disjoint."""

import hashlib
import operator
import random
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stillhouse.core.config.schema import SourceConfig
from stillhouse.core.data.readers.records import Record, RowPicker
from stillhouse.core.utils.errors import UserError

DEFAULT_ROWS = {"train": 10_000, "val": 200, "test": 200}
SPLIT_OF_HASH = ["val", "test"] + ["train"] * 8
MAX_FRUITLESS_DRAWS = 2000  # after this many in a row give nothing new, a small task counts as used up
MAX_OPTION_VALUE = 10**6
ALPHABETS = {"digits": string.digits, "letters": string.ascii_lowercase}
SYLLABLES = [consonant + vowel for consonant in "bdfklmnrstvz" for vowel in "aeiou"]
LENGTH_OPTIONS = ("min_length", "max_length")


@dataclass(frozen=True)
class TaskOptions:
    """What a source's `options` can set."""

    symbols: str = "digits"  # or letters, integers, or the characters themselves
    min_length: int = 3  # in symbols, digits, numbers or syllables
    max_length: int = 6
    max_value: int = 99  # of integers


class TaskInstance(NamedTuple):
    identity: str  # the same for problems that must share a split, such as 1+2 and 2+1
    row: dict[str, Any]


@dataclass(frozen=True)
class Task:
    draw: Callable[[random.Random, TaskOptions], TaskInstance]
    option_names: tuple[str, ...]
    defaults: TaskOptions


def _random_below(rng: random.Random, count: int) -> int:
    return int(rng.random() * count)  # random() is the one method whose stream Python keeps fixed


def _random_length(rng: random.Random, options: TaskOptions) -> int:
    return options.min_length + _random_below(rng, options.max_length - options.min_length + 1)


def _random_number(rng: random.Random, options: TaskOptions) -> int:
    digits = [str(_random_below(rng, 10)) for _ in range(_random_length(rng, options))]
    return int("".join(digits))


def _sequence_task(name: str, solve: Callable[[list[Any]], list[Any]]) -> Task:
    """Returns a task from one sequence of symbols to another, such as `sort 4172=` → `1247`."""

    def draw(rng: random.Random, options: TaskOptions) -> TaskInstance:
        symbols: range | str
        if options.symbols == "integers":
            symbols = range(options.max_value + 1)
            separator = " "
        else:
            symbols = ALPHABETS.get(options.symbols, options.symbols)
            separator = ""
        items = [symbols[_random_below(rng, len(symbols))] for _ in range(_random_length(rng, options))]
        question = separator.join(map(str, items))
        answer = separator.join(map(str, solve(items)))
        return TaskInstance(identity=question, row={"prompt": f"{name} {question}=", "completion": answer})

    return Task(draw, option_names=(*LENGTH_OPTIONS, "symbols", "max_value"), defaults=TaskOptions())


def _arithmetic_task(name: str, sign: str, solve: Callable[[int, int], int], max_digits: int) -> Task:
    """Returns a task with two operands whose order does not matter, such as `add 12+345=` → `357`."""

    def draw(rng: random.Random, options: TaskOptions) -> TaskInstance:
        left = _random_number(rng, options)
        right = _random_number(rng, options)
        row = {"prompt": f"{name} {left}{sign}{right}=", "completion": str(solve(left, right))}
        return TaskInstance(identity=f"{min(left, right)} {max(left, right)}", row=row)

    return Task(draw, option_names=LENGTH_OPTIONS, defaults=TaskOptions(min_length=1, max_length=max_digits))


def _draw_countdown(rng: random.Random, options: TaskOptions) -> TaskInstance:
    """Combines random numbers from left to right, and asks for the value that this reaches."""
    numbers = [1 + _random_below(rng, options.max_value) for _ in range(_random_length(rng, options))]
    value = numbers[0]
    expression = str(value)
    steps: list[str] = []
    for number in numbers[1:]:
        results = {"+": value + number, "-": value - number, "*": value * number, "/": value / number}
        allowed = [sign for sign, result in results.items() if sign == "+" or (0 < result < 1000 and result % 1 == 0)]
        sign = allowed[_random_below(rng, len(allowed))]
        result = int(results[sign])
        left_side = f"({expression})" if steps else expression
        expression = f"{left_side} {sign} {number}"
        steps.append(f"{value} {sign} {number} = {result}.")
        value = result

    numbers.sort()  # or their order would give the solution away
    prompt = (
        f"Using the numbers {numbers}, each exactly once, and + - * / with brackets, make {value}. "
        "Think inside <think></think>, then give only the expression inside <answer></answer>."
    )
    completion = f"<think>{' '.join(steps)}</think>\n<answer>{expression}</answer>"
    row = {"prompt": prompt, "completion": completion, "nums": numbers, "target": value}
    return TaskInstance(identity=f"{numbers} {value}", row=row)


def _draw_order(rng: random.Random, options: TaskOptions) -> TaskInstance:
    """Makes up a customer, whose order `configs/shop.py` has. It has no answer: only the tools know that."""
    syllables = [SYLLABLES[_random_below(rng, len(SYLLABLES))] for _ in range(_random_length(rng, options))]
    customer = "".join(syllables).title()
    row = {"prompt": f"Find the order of the customer {customer}.", "customer_id": customer}
    return TaskInstance(identity=customer, row=row)


TASKS = {
    "copy": _sequence_task("copy", list),
    "reverse": _sequence_task("reverse", lambda items: items[::-1]),
    "sort": _sequence_task("sort", sorted),
    "unique": _sequence_task("unique", lambda items: list(dict.fromkeys(items))),
    "max": _sequence_task("max", lambda items: [max(items)]),
    "add": _arithmetic_task("add", "+", operator.add, max_digits=3),
    "multiply": _arithmetic_task("multiply", "*", operator.mul, max_digits=2),
    "countdown": Task(
        _draw_countdown, option_names=(*LENGTH_OPTIONS, "max_value"), defaults=TaskOptions(max_length=4, max_value=50)
    ),
    "orders": Task(_draw_order, option_names=LENGTH_OPTIONS, defaults=TaskOptions(min_length=2, max_length=3)),
}


def read_task(source: SourceConfig, split: str, picker: RowPicker) -> Iterator[Record]:
    """Yields distinct rows of the task that `source.path` names, all of which belong to `split`."""
    name = source.path.removeprefix("task:")
    if name not in TASKS:
        raise UserError(f"data.{split}: there is no {source.path}. The tasks are: {', '.join(TASKS)}")
    task = TASKS[name]
    options = _read_options(source, task)
    rng = random.Random(f"{source.seed} {name} {split}")
    wanted_rows = source.max_samples or DEFAULT_ROWS[split]
    seen_prompts: set[str] = set()
    picker.watch(lambda: len(seen_prompts) / wanted_rows)
    fruitless_draws = 0
    while len(seen_prompts) < wanted_rows and fruitless_draws < MAX_FRUITLESS_DRAWS:
        problem = task.draw(rng, options)
        prompt = problem.row["prompt"]
        if _split_of(problem) != split or prompt in seen_prompts:
            fruitless_draws += 1
            continue
        seen_prompts.add(prompt)
        fruitless_draws = 0
        if picker.takes_next():
            yield Record(f"{source.path}, row {len(seen_prompts)}", problem.row)


def _split_of(problem: TaskInstance) -> str:
    digest = hashlib.sha256(problem.identity.encode()).digest()
    return SPLIT_OF_HASH[int.from_bytes(digest[:4]) % len(SPLIT_OF_HASH)]


def _read_options(source: SourceConfig, task: Task) -> TaskOptions:
    given = dict(source.options)
    if "length" in given:
        length = given.pop("length")
        given = {"min_length": length, "max_length": length} | given
    for name, value in given.items():
        if name not in task.option_names:
            raise UserError(f"{source.path} has no option {name}. It takes length, {', '.join(task.option_names)}")
        is_count = type(value) is int and 0 < value <= MAX_OPTION_VALUE
        is_text = isinstance(value, str) and value != ""
        if not (is_text if name == "symbols" else is_count):
            raise UserError(f"{source.path}: the option {name} cannot be {value!r}")
    options = replace(task.defaults, **given)
    if options.min_length > options.max_length:
        raise UserError(f"{source.path}: min_length={options.min_length} is above max_length={options.max_length}")
    if "max_value" in given and "symbols" in task.option_names and options.symbols != "integers":
        raise UserError(f"{source.path}: max_value needs symbols: integers")
    return options
