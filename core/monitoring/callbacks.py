"""Calls the functions of `train.callbacks` after a step, an evaluation and a save, to add metrics or end the run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, SupportsFloat

from stillhouse.core.monitoring.metrics import Metrics, check_metric_name
from stillhouse.core.utils.errors import UserError, on_every_rank, on_main_rank
from stillhouse.core.utils.logging import log
from stillhouse.core.utils.user_code import (
    accepted_arguments,
    arguments_of,
    describe_exception,
    import_function,
    short_name,
)
from stillhouse.parallel.collectives import gather_objects

KEY = "train.callbacks"
ARGUMENTS = ("event", "step", "metrics", "run_dir", "checkpoint", "engine")
STOP = "stop"  # in what a callback returns, this is no metric

Event = Literal["step", "evaluation", "save"]


class CallbackResult(NamedTuple):
    """The metrics that a callback adds, and whether it ends the run."""

    metrics: dict[str, float]
    stop: bool


@dataclass(frozen=True)
class Callback:
    """A user's function, whose results are checked."""

    name: str
    function: Callable[..., Any]

    @property
    def takes_engine(self) -> bool:
        """Whether it names `engine`. `**kwargs` does not ask for that."""
        return "engine" in arguments_of(self.function).named

    def __call__(self, metrics: Metrics, **arguments: Any) -> CallbackResult:
        source = f"{KEY}: {self.name}"
        given = arguments["metrics"] = dict(metrics)
        accepted = {name: arguments[name] for name in accepted_arguments(self.function, arguments)}
        try:
            result = self.function(**accepted)
        except Exception as error:
            raise UserError(f"{source} raised {describe_exception(error)}") from error
        if result is not None and not isinstance(result, Mapping):
            raise UserError(f'{source} must return None or a dict, such as {{"{STOP}": True}}, not {result!r:.100}')

        # It may also have written into the dict that it was given, or have returned that.
        added = {name: value for name, value in {**given, **(result or {})}.items() if value is not metrics.get(name)}
        stop = bool(added.pop(STOP, False))
        for name, value in added.items():
            check_metric_name(name, metrics, source)
            if not isinstance(value, SupportsFloat) or getattr(value, "ndim", 0) > 0:
                raise UserError(f"{source} must give the metric {name} one number, not {value!r:.100}")
        return CallbackResult({name: float(value) for name, value in added.items()}, stop)


def load_callbacks(names: Sequence[str]) -> list[Callback]:
    """Imports the callbacks, and refuses one that needs an argument that none can get."""
    callbacks = [Callback(short_name(name), import_function(name, KEY)) for name in names]
    for callback in callbacks:
        for argument in arguments_of(callback.function).required:
            if argument not in ARGUMENTS:
                raise UserError(f"{KEY}: {callback.name} takes {argument}. A callback can take {', '.join(ARGUMENTS)}")
    return callbacks


class Callbacks:
    """Calls a run's callbacks. They run on the first rank alone, so that what they do happens once.

    One that names `engine` runs on every rank, since the engine's calls need them all. The first rank's result counts.

    Args:
        callbacks: The callbacks, in the order in which they are called.
        run_dir: The run's folder.
        engine: The engine that trains.
        on_end: What every rank calls as soon as a callback asks to end the run.
    """

    def __init__(
        self, callbacks: Sequence[Callback], run_dir: Path, engine: Any, on_end: Callable[[], None] = lambda: None
    ) -> None:
        self._on_end = on_end
        self._callbacks = callbacks
        self._run_dir = run_dir
        self._engine = engine
        self.end_run = False  # whether a callback has asked for that
        self.fault: UserError | None = None  # to be raised once the run has been saved

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def after(self, event: Event, step: int, metrics: Metrics, checkpoint: Path | None = None) -> dict[str, float]:
        """Calls them all, and returns the metrics that they add. Every rank must call this."""
        if not self._callbacks or self.fault is not None:
            return {}
        added: dict[str, float] = {}
        stopped_by = []
        for callback in self._callbacks:
            try:
                result = self._call(callback, metrics | added, event=event, step=step, checkpoint=checkpoint)
            except UserError as error:
                self.fault = error
                return {}
            added |= result.metrics
            if result.stop:
                stopped_by.append(callback.name)
        if stopped_by and not self.end_run:
            log.info("The callback %s ends the run at step %d", stopped_by[0], step)
            self.end_run = True
            self._on_end()
        return added

    def _call(self, callback: Callback, metrics: Metrics, **arguments: Any) -> CallbackResult:
        ranks = self._engine.mesh.host
        call = partial(callback, metrics, run_dir=self._run_dir, **arguments)
        if callback.takes_engine:
            return gather_objects(on_every_rank(ranks, partial(call, engine=self._engine)), ranks)[0]
        return on_main_rank(ranks, call)
