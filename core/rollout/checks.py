"""The built-in rewards. Each scores one completion's text. Text is parsed, and never run as code."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
MAX_CHARACTERS = 200  # of a number or an expression
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
COUNTDOWN_TAGS = ["<think>", "</think>", "<answer>", "</answer>"]


def exact_match(text: str, reference: str) -> float:
    return float(text.strip() == str(reference).strip())


def last_number(text: str) -> Fraction | None:
    """The first number after GSM8K's ####, or else the last one."""
    _, marked, after = text.rpartition("####")
    found = (NUMBER.findall(after)[:1] if marked else []) or NUMBER.findall(text)[-1:]
    return Fraction(re.sub("[,$]", "", found[0])) if found and len(found[0]) <= MAX_CHARACTERS else None


def final_number(text: str, reference: str) -> float | None:
    wanted = last_number(str(reference))
    return None if wanted is None else float(last_number(text) == wanted)


def chosen_letter(text: str) -> str | None:
    """The letter after "answer is" or "answer:", or else the one that the text opens with."""
    stated = re.findall(r"(?i:answer)(?: is)?[\s:*(]{1,9}([A-J])\b", text)
    opening = re.match(r"[\s*(]*([A-J])(?:[.):*]|[ \t]*(?:\n|$))", text)
    return stated[0] if stated and not opening else opening[1] if opening else None


def multiple_choice(text: str, reference: str) -> float | None:
    wanted = chosen_letter(str(reference))
    return None if wanted is None else float(chosen_letter(text) == wanted)


def _worked_out(node: ast.AST, used: list[int]) -> Fraction:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](_worked_out(node.left, used), _worked_out(node.right, used))
    raise ValueError


def _countdown_value(text: str, nums: list[int]) -> Fraction | None:
    """What the last answer comes to, if it is arithmetic on exactly the given numbers."""
    _, opened, rest = text.rpartition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    expression, used = " ".join(answer.partition("=")[0].split()), list[int]()
    if not (opened and closed and re.fullmatch(rf"[0-9+\-*/() ]{{1,{MAX_CHARACTERS}}}", expression)):
        return None
    try:
        value = _worked_out(ast.parse(expression, mode="eval").body, used)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None
    return value if sorted(used) == sorted(map(int, nums)) else None


def countdown_correct(text: str, nums: list[int], target: int) -> float:
    return float(_countdown_value(text, nums) == int(target))


def countdown_format(text: str) -> float:
    """Thinking and then an answer, once each, with nothing around them."""
    pieces = re.split("(</?think>|</?answer>)", text)
    return float(pieces[1::2] == COUNTDOWN_TAGS and not "".join(pieces[::4]).strip())


def countdown_valid_numbers(text: str, nums: list[int]) -> float:
    return float(_countdown_value(text, nums) is not None)


def countdown_proximity(text: str, nums: list[int], target: int) -> float:
    """From 1 at the target down to 0 at the target's own size away."""
    value = _countdown_value(text, nums)
    return 0.0 if value is None else float(max(Fraction(0), 1 - abs(value - int(target)) / max(1, abs(int(target)))))


CHECKS: dict[str, Callable[..., Any]] = {
    check.__name__: check
    for check in (
        exact_match,
        final_number,
        multiple_choice,
        countdown_correct,
        countdown_format,
        countdown_valid_numbers,
        countdown_proximity,
    )
}
