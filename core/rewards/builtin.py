"""The built-in rewards. The model's text is parsed, and never run as code.

Each takes one completion's text, and then the data's columns that its other parameters name. It returns a score from 0
to 1, or None where the reference gives it nothing to compare with.
"""

import ast
import json
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from itertools import islice
from typing import Any

from stillhouse.core.rewards.numbers import MAX_CHARACTERS, final_result, last_box

THINK = "<think>"
TAGS = [THINK, "</think>", "<answer>", "</answer>"]  # in the order of a well-formed answer
MAX_TOOL_CALLS = 100

# "B", "B." or "(B) cats" at the start of a text, but not "A cat".
OPENING_LETTER = re.compile(r"[\s*(]*([A-J])(?:[.):*]|[ \t]*(?:\n|$))")
# "the answer is B" or "Answer: **B**", but not "Answer: I think".
STATED_LETTER = re.compile(r"(?i:answer(?: is)?[\s:*($]{1,9}(?:(?:option|choice)[\s*(]{1,3})?)(?!I'|I [a-z])([A-J])\b")
# The "B", "(B)" or "\text{B}" in a box.
BOXED_LETTER = re.compile(r"(?:\\[a-z]+\{|[\s(])*([A-J])(?:[.):}]|\s*$)")
OBJECT_START = re.compile(r'\{\s*"')

ARITHMETIC = re.compile(r"[0-9+\-*/() ]+")
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _last_answer(text: str) -> str | None:
    """Returns what the last `<answer>…</answer>` holds."""
    _, opened, rest = text.rpartition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    return answer if opened and closed else None


def conclusion(text: str) -> str:
    """Returns what follows the reasoning, or the part of that in `<answer>` tags. Unfinished reasoning has none."""
    text = text.rpartition("</think>")[2]
    answer = _last_answer(text)
    return (text.partition(THINK)[0] if answer is None else answer).strip()


def exact_match(text: str, reference: str) -> float | None:
    """Returns 1 if the text equals the reference, apart from reasoning, outer space and the layout of tool calls."""
    wanted = conclusion(str(reference))
    if not wanted:  # or a model that says nothing would be right
        return None
    return float(_with_plain_calls(conclusion(text)) == _with_plain_calls(wanted))


def _with_plain_calls(text: str) -> list[str]:
    """Returns the text in pieces, with each tool call's JSON in one canonical form and no space around it."""
    pieces = []
    position = 0
    for start in islice(OBJECT_START.finditer(text), MAX_TOOL_CALLS):
        if start.start() < position:
            continue
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(text, start.start())
            if "name" in value and ("arguments" in value or "parameters" in value):
                pieces += [text[position : start.start()].strip(), json.dumps(value, sort_keys=True)]
                position = end
    return [*pieces, text[position:].strip()]


def final_number(text: str, reference: str) -> float | None:
    """Returns 1 if the text and the reference come to the same number."""
    reference = conclusion(str(reference))
    wanted = final_result(reference)
    if wanted is None:
        return None
    text = conclusion(text)
    if last_box(text) is not None and last_box(reference) is None and not re.search(r"[A-Za-z]{2,}\s|####", reference):
        # A bare reference, such as `(1, 2)`, is what the box should hold.
        wanted = final_result(f"\\boxed{{{reference}}}") or wanted
    found = final_result(text)
    return float(found is not None and found.equals(wanted))


def multiple_choice(text: str, reference: str) -> float | None:
    """Returns 1 if the text and the reference choose the same letter."""
    wanted = chosen_letter(str(reference))
    if wanted is None:
        return None
    return float(chosen_letter(text) == wanted)


def chosen_letter(text: str) -> str | None:
    """Returns the letter in the last box, or else the one that opens the text, or the first after "answer is"."""
    text = conclusion(text)
    box = last_box(text)
    boxed = BOXED_LETTER.match(box[1]) if box else None
    match = boxed or OPENING_LETTER.match(text) or STATED_LETTER.search(text)
    return match[1] if match else None


def countdown_correct(text: str, nums: list[int], target: int) -> float:
    """Returns 1 if the answer makes `target` by arithmetic that uses each of `nums` once."""
    return float(_countdown_value(text, nums) == int(target))


def countdown_format(text: str) -> float:
    """Returns 1 if the text is thinking and then an answer, once each, with nothing around or between them."""
    # Text and tags alternate: [before, <think>, thought, </think>, between, <answer>, answer, </answer>, after].
    pieces = re.split("(</?think>|</?answer>)", text)
    tags = pieces[1::2]
    outside_tags = "".join(pieces[::4])
    return float(tags == TAGS and not outside_tags.strip())


def countdown_valid_numbers(text: str, nums: list[int]) -> float:
    """Returns 1 if the answer is arithmetic that uses each of `nums` once, whatever it comes to."""
    return float(_countdown_value(text, nums) is not None)


def countdown_proximity(text: str, nums: list[int], target: int) -> float:
    """Returns 1 if the answer makes `target`, falling to 0 as it misses by the target's own size."""
    value = _countdown_value(text, nums)
    if value is None:
        return 0.0
    target = int(target)
    relative_miss = abs(value - target) / max(1, abs(target))
    return float(max(Fraction(0), 1 - relative_miss))


def _countdown_value(text: str, nums: list[int]) -> Fraction | None:
    """Returns what the last answer comes to, if it is arithmetic on exactly the given numbers."""
    left_side, _, _ = (_last_answer(text) or "").partition("=")
    expression = " ".join(left_side.split())
    if len(expression) > MAX_CHARACTERS or not ARITHMETIC.fullmatch(expression):
        return None
    used_numbers: list[int] = []
    try:
        value = _evaluate(ast.parse(expression, mode="eval").body, used_numbers)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None
    return value if sorted(used_numbers) == sorted(map(int, nums)) else None


def _evaluate(node: ast.AST, used_numbers: list[int]) -> Fraction:
    """Returns the exact value of whole numbers joined by + - * /, and appends each number to `used_numbers`."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        used_numbers.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        left = _evaluate(node.left, used_numbers)
        right = _evaluate(node.right, used_numbers)
        return OPERATORS[type(node.op)](left, right)
    raise ValueError("not arithmetic on whole numbers")


CHECKS: dict[str, Callable[..., Any]] = {
    "exact_match": exact_match,
    "final_number": final_number,
    "multiple_choice": multiple_choice,
    "countdown_correct": countdown_correct,
    "countdown_format": countdown_format,
    "countdown_valid_numbers": countdown_valid_numbers,
    "countdown_proximity": countdown_proximity,
}
