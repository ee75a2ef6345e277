"""Runs a chat template in the Jinja sandbox that transformers gives it, on a given day and with a limit on its work.

`apply_chat_template` can do neither, since it takes no function as a variable. It also copies and changes the messages
in ways that differ between versions of transformers. So the environment is set up here, and tests hold it to that
function's output.
"""

import datetime
import json
from collections.abc import Iterable, Sized
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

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


def _counted(items: nodes.Node) -> nodes.Filter:
    return nodes.Filter(items, BUDGET, [], [], None, None, lineno=items.lineno)


class _GenerationTag(Extension):
    """Prints the content of `{% generation %}`, by which some templates mark their targets for transformers."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _SafeNamespace(Namespace):
    """Refuses names that start with an underscore, by which a template could pass it off as another object."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a name in a namespace cannot start with an underscore, as {name!r} does")
        super().__setitem__(name, value)


class _SafeDict:
    """Makes dicts, but lacks the class's own methods, by which a template could change any dict."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def _compile(text: str) -> Template:
    """Returns the template, changed so that each loop and each macro counts its steps."""
    extensions = [_GenerationTag, loopcontrols]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters |= {"tojson": _to_json, BUDGET: _count_steps}
    environment.globals.update(raise_exception=_raise_exception, namespace=_SafeNamespace, dict=_SafeDict())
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
    """Returns what the template prints. `variables` has `messages`, and all else that it may read."""
    return _compile(text).render(variables | {"strftime_now": today.strftime, BUDGET: _WorkBudget(variables)})
