"""Runs a chat template in transformers' Jinja sandbox, on a given day and within a limit on its work.

`apply_chat_template` allows neither, and what it does to the messages first differs between versions of transformers.
"""

import datetime
from collections.abc import Iterable, Sized
from functools import lru_cache
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context

from stillhouse.core.data.rows.types import RowError

# The limit on loop iterations: a base, and more for a large chat. Some templates scan all messages for each message.
BASE_STEPS = 1_000_000
STEPS_PER_CHARACTER = 10
STEPS_PER_MESSAGE_PAIR = 4
STEPS_PER_CALL = 10  # of a macro or a recursive loop
BUDGET = "_work_budget"  # the name of the filter that counts, and of the variable that holds the count


class _WorkBudget:
    """Counts a rendering's steps. A clock would refuse on a busy machine what it allows on an idle one."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        self._limit = BASE_STEPS
        self._spent = 0

    def spend(self, steps: int) -> None:
        self._spent += steps
        if self._spent <= self._limit:
            return
        if self._limit == BASE_STEPS:  # few renderings get here, so the chat is only measured now
            self._limit += STEPS_PER_CHARACTER * len(repr(self._variables))
            self._limit += STEPS_PER_MESSAGE_PAIR * len(self._variables["messages"]) ** 2
        if self._spent > self._limit:
            raise RowError(
                f"the chat template does not finish: it loops more than {self._limit:,} times. "
                "Correct it, or set data.chat_template to another"
            )


@pass_context
def _count_steps(context: Context, items: Iterable[Any]) -> Iterable[Any]:
    if not isinstance(items, Sized):
        items = list(items)
    context[BUDGET].spend(len(items))
    return items


def _counted(items: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(items, BUDGET, [], [], None, None, lineno=items.lineno)


@lru_cache(maxsize=16)
def _compile(text: str) -> Template:
    """The template, changed so that each loop and each macro counts its steps."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template("").environment.overlay()
    environment.filters = environment.filters | {BUDGET: _count_steps}
    tree = environment.parse(text)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _counted(loop.iter)
    recursive_loops = [loop for loop in tree.find_all(nodes.For) if loop.recursive]
    callables: list[nodes.Macro | nodes.For] = [*tree.find_all(nodes.Macro), *recursive_loops]
    for called in callables:
        steps = nodes.Const((None,) * STEPS_PER_CALL, lineno=called.lineno)
        called.body.insert(0, nodes.ExprStmt(_counted(steps), lineno=called.lineno))
    return environment.from_string(tree)


def run_template(text: str, variables: dict[str, Any], today: datetime.date) -> str:
    """What the template prints. `variables` has `messages`, and all else that it may read."""
    return _compile(text).render(variables | {"strftime_now": today.strftime, BUDGET: _WorkBudget(variables)})
