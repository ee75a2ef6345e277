"""Loads the tools and the environment that a config names. They have the form that TRL's trainers take."""

import asyncio
import inspect
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from stillhouse.core.config.schema import RolloutConfig
from stillhouse.core.utils.errors import UserError, first_line
from stillhouse.core.utils.user_code import Function, arguments_of, describe_exception, import_function, short_name

Schema = dict[str, Any]  # a tool's description, as chat templates take it

HOOKS = ("reset", "reply", "get_reward")  # the methods of an environment that are no tools


@dataclass(frozen=True)
class Environment:
    """Describes the user's environment, of which each episode gets an instance."""

    name: str
    make: Function
    hooks: dict[str, Function]  # those of `HOOKS` that its class has
    tools: dict[str, Function]  # its class's other public methods

    @staticmethod
    def load(name: str) -> "Environment":
        make = import_function(name, "rollout.environment")
        if required := arguments_of(make).required:
            raise UserError(f"rollout.environment: {name} needs the argument {required[0]}. It is made without any")
        try:
            kind = make if inspect.isclass(make) else type(make())
        except (Exception, SystemExit) as error:
            raise UserError(f"rollout.environment: {name} raised {describe_exception(error)}") from error
        members = inspect.getmembers(kind, inspect.isfunction)
        methods: dict[str, Function] = {name: method for name, method in members if not name.startswith("_")}
        if "reset" not in methods:
            raise UserError(f"rollout.environment: {name} has no method reset(self, **row), which starts an episode")
        hooks = {name: method for name, method in methods.items() if name in HOOKS and not _is_reply_tool(method)}
        tools = {name: method for name, method in methods.items() if name not in hooks}
        return Environment(kind.__name__, make, hooks, tools)


def _is_reply_tool(method: Function) -> bool:
    """Returns whether this is a tool that happens to be called `reply`, as an environment written for TRL may have."""
    takes_text = any(each.annotation in (str, "str") for each in inspect.signature(method).parameters.values())
    return method.__name__ == "reply" and takes_text


def _schema_of(function: Function, name: str, key: str) -> Schema:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # its own two, or whatever a type hint raises
        fix = "A tool is a function with type hints, and a docstring that lists its arguments under `Args:`"
        if key == "rollout.environment":
            fix += ". If this method is no tool, start its name with _"
        raise UserError(f"{key}: {name} cannot be described to the model: {first_line(error)}. {fix}") from None


@dataclass
class Toolbox:
    """Holds all that a model may act on, and the limits of an episode."""

    functions: dict[str, Function]  # by the name that the model calls them by
    environment: Environment | None
    schemas: list[Schema]  # of the functions, and then of the environment's tools
    settings: RolloutConfig
    reported_errors: set[tuple[str, type]] = field(default_factory=set)  # by tool

    @staticmethod
    def load(settings: RolloutConfig) -> "Toolbox | None":
        if not settings.has_episodes:
            return None
        functions = {}
        schemas = []
        for name in settings.tools:
            function = import_function(name, "rollout.tools")
            if inspect.isclass(function):
                raise UserError(f"rollout.tools: {short_name(name)} is a class. Name it as rollout.environment")
            schemas.append(_schema_of(function, name, "rollout.tools"))
            functions[function.__name__] = function
        environment = Environment.load(settings.environment) if settings.environment else None
        if environment is not None:
            for name, method in environment.tools.items():
                schema = _schema_of(method, f"{environment.name}.{name}", "rollout.environment")
                schema["function"]["name"] = name  # an alias has another name than its function
                schemas.append(schema)
        toolbox = Toolbox(functions, environment, schemas, settings)
        for name in toolbox.names:
            if toolbox.names.count(name) > 1:
                raise UserError(f"rollout.tools: two tools are called {name}, and the model calls by name. Rename one")
        return toolbox

    @property
    def names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.schemas]

    def has_hook(self, name: str) -> bool:
        return self.environment is not None and name in self.environment.hooks

    @cached_property
    def call_slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.settings.max_concurrent_calls)
