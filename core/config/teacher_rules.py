"""Reads `teacher` and `teachers` as one list, and refuses the keys that a teacher cannot serve."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from stillhouse.core.config.data_sources import sources_of
from stillhouse.core.config.schema import SPLITS, Config, LossConfig, TeacherConfig
from stillhouse.core.config.settings import walk_keys
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log

SELF = "self"  # as `teacher.path`: the student's own weights
DEFAULT_TOP_K = 64
SERVED_TOP_K = 20  # the most that vLLM gives, unless it was started with a higher --max-logprobs
VIEW_KEYS = ("align", "prompt_template", "system")
NATIVE_KEYS = ("family", "init", "quantize", "attention", "parallel.tp", "parallel.ep", "parallel.zero")


def teachers_of(config: Config) -> dict[str, TeacherConfig]:
    """Returns the run's teachers by name. The one under `teacher` has the empty name."""
    has_one = config.teacher.path is not None or config.teacher.cache is not None
    return {"": config.teacher} if has_one else config.teachers


def teacher_configs(config: Config) -> dict[str, Config]:
    """Returns, by each teacher's name, the config as it would be with that one alone, under `teacher`."""
    return {name: replace(config, teacher=settings, teachers={}) for name, settings in teachers_of(config).items()}


def map_teachers(config: Config, change: Callable[[Config], TeacherConfig]) -> Config:
    """Returns `config` with the teacher that `change` makes of each of `teacher_configs`."""
    changed = {name: change(alone) for name, alone in teacher_configs(config).items()}
    return replace(config, teacher=changed[""]) if "" in changed else replace(config, teachers=changed)


def section_of(name: str) -> str:
    """Returns the section that holds the keys of the teacher called `name`."""
    return f"teachers.{name}" if name else "teacher"


@contextmanager
def about_teacher(name: str) -> Iterator[None]:
    """Rewrites the block's errors, which speak of `teacher.KEY`, for the teacher called `name`."""
    try:
        yield
    except UserError as error:
        if name:
            keys = "|".join(vars(TeacherConfig()))
            renamed = re.sub(rf"(?<![\w./-])teacher\.(?=({keys})\b)", f"teachers.{name}.", str(error))
            error.args = (renamed if f"teachers.{name}" in renamed else f"teachers.{name}: {error}",)
        raise


def has_own_view(settings: TeacherConfig) -> bool:
    """Returns whether the teacher reads other tokens than the student does."""
    return any(getattr(settings, name) is not None for name in VIEW_KEYS)


def needs_rows(config: Config) -> bool:
    """Returns whether samples must keep their rows, to be routed or to be shown to a teacher in its own way."""
    return bool(config.teachers) or has_own_view(config.teacher)


def is_exact(config: Config) -> bool:
    """Returns whether distillation is over the whole vocabulary. `config` is resolved, so its teachers agree."""
    return any(settings.top_k == 0 for settings in teachers_of(config).values())


def largest_top_k(config: Config) -> int:
    return max((settings.top_k or 0 for settings in teachers_of(config).values()), default=0)


def actors_score(config: Config) -> bool:
    """Returns whether actors run the teachers. Hidden states are too large to send, and an EMA is the learner's."""
    has_average = any(settings.ema is not None for settings in teachers_of(config).values())
    return config.rollout.has_actors and not is_exact(config) and not has_average


def refuse_keys(settings: TeacherConfig, names: tuple[str, ...], reason: str) -> None:
    """Refuses any of these keys that is set. `reason` completes "KEY has no meaning …"."""
    defaults = {key.dotted: key.value for key in walk_keys(TeacherConfig())}
    for key in walk_keys(settings):
        if key.dotted in names and key.value != defaults[key.dotted]:
            raise UserError(f"teacher.{key.dotted} has no meaning {reason}. Remove it")


def _why_only_top_k(settings: TeacherConfig) -> str | None:
    if settings.cache is not None:
        return "a live teacher: a cache holds only the top k"
    if settings.url is not None:
        return "a teacher that runs here: the server at teacher.url sends only the top k"
    return None


def check_aligned(config: Config) -> None:
    """Refuses the losses that cannot work once `teacher` has turned out to have another tokenizer."""
    if config.teacher.top_k == 0:
        raise UserError(
            "The exact loss needs the student's vocabulary: teacher.align maps only the top k. "
            "Leave top_k=0 out, or set it above 0"
        )
    if config.loss.tail == "renormalize":
        raise UserError(
            "loss.tail=renormalize would drop the mass that teacher.align cannot map, which may be all. Use bucket"
        )
    if config.loss.hidden_weight:
        raise UserError(
            "loss.hidden_weight compares the two models token by token, but under teacher.align they read different "
            "tokens. Set loss.hidden_weight=0"
        )


def _check_self(settings: TeacherConfig) -> None:
    if settings.path != SELF:
        if settings.ema is not None:
            raise UserError("teacher.ema averages the student's weights, so it needs teacher.path=self")
        return
    of_another_model = ("revision", "family", "init", "url", "align", "trust_remote_code")
    refuse_keys(settings, of_another_model, "with teacher.path=self, which is the student's own model")
    if settings.engine == "transformers":
        raise UserError("teacher.path=self runs as the student does, so teacher.engine cannot be transformers")
    if settings.ema is not None:
        refuse_keys(settings, ("cache",), "with teacher.ema: that teacher changes at every step")
        refuse_keys(settings, NATIVE_KEYS, "with teacher.ema, which runs in the student's own layers")


def _check_one(settings: TeacherConfig, config: Config) -> None:
    if settings.path is None and settings.cache is None:
        raise UserError("teacher.path is not set. Name a model, or a teacher.cache")
    _check_self(settings)

    if settings.url is None:
        refuse_keys(settings, ("api_key_env",), "without teacher.url")
    elif settings.path is None:
        raise UserError("teacher.url needs teacher.path, which names the served model and its tokenizer")
    else:
        local_keys = ("engine", "parallel.micro_batch_tokens", *NATIVE_KEYS)
        refuse_keys(settings, local_keys, "with teacher.url: the server decides how its model runs")
        if config.loss.temperature != 1:
            raise UserError(
                f"loss.temperature is {config.loss.temperature:g}, and the server at teacher.url would ignore it: "
                "vLLM scores a prompt at temperature 1. Set loss.temperature=1, or run the teacher locally"
            )
    if settings.engine == "transformers":
        refuse_keys(settings, NATIVE_KEYS, "with teacher.engine=transformers, which loads the whole model as it is")

    reason = _why_only_top_k(settings)
    if settings.top_k == 0 and reason is not None:
        raise UserError(f"teacher.top_k=0 needs {reason}. Unset one of them")
    if settings.cache is not None and config.rollout.is_on_policy:
        raise UserError("A cache cannot score new samples. Unset teacher.cache, or set rollout.mode=none")


def check_teachers(config: Config) -> None:
    """Refuses teachers that do not go together, and then the keys that each cannot serve."""
    teachers = config.teachers
    if teachers and config.teacher != TeacherConfig():
        raise UserError("teacher and teachers are both set. Move the keys of teacher under teachers.NAME")
    for name in teachers:
        if not re.fullmatch(r"[\w-]+", name):
            raise UserError(f"teachers: {name!r} will be part of keys and metrics, so it must be a plain word")
    caches = [settings.cache for settings in teachers.values() if settings.cache is not None]
    if len(set(caches)) < len(caches):
        raise UserError("teachers: a cache holds the scores of one teacher. Give each its own folder")

    exact = [name for name, settings in teachers.items() if settings.top_k == 0]
    sparse = [name for name, settings in teachers.items() if settings.top_k or _why_only_top_k(settings)]
    if exact and sparse:
        raise UserError(
            f"teachers.{exact[0]}.top_k=0 asks for the exact loss, but teachers.{sparse[0]} gives a top k, and a run "
            "has one distillation loss. Give every teacher a top_k, or none"
        )
    for name, settings in teachers_of(config).items():
        with about_teacher(name):
            _check_one(settings, config)


def check_sources_name_teachers(config: Config) -> None:
    """Refuses a source that names an unknown teacher. It takes the whole run's config, not one teacher's."""
    teachers = config.teachers
    for split in SPLITS:
        for source in sources_of(config.data, split):
            if source.teacher is None or source.teacher in teachers:
                continue
            if not teachers_of(config):  # such as a stage of plain fine-tuning, before one with teachers
                log.warning("data.%s.teacher of %s has no effect without teachers", split, source.path)
            else:
                known = f"Choose from: {', '.join(teachers)}" if teachers else "Define it under teachers"
                raise UserError(f"data.{split}: {source.path} names the teacher {source.teacher!r}. {known}")


def usual_top_k(settings: TeacherConfig) -> int:
    return DEFAULT_TOP_K if settings.url is None else SERVED_TOP_K


def needs_whole_tail(loss: LossConfig) -> bool:
    """Returns whether a top-k would bias the gradient.

    Every divergence but forward KL depends on the tail's shape, and a temperature above 1 moves much of the mass there.
    Whoever renormalizes has asked to do without that mass.
    """
    return loss.divergence != "forward_kl" or (loss.temperature > 1 and loss.tail == "bucket")


def fill_in_top_k(config: Config) -> None:
    """Gives each live teacher its top-k. That of a teacher cache stays unset, since the cache knows its own."""
    teachers = teachers_of(config).values()
    can_be_exact = not any(settings.top_k or settings.align or _why_only_top_k(settings) for settings in teachers)
    exact = is_exact(config) or (can_be_exact and needs_whole_tail(config.loss))
    for settings in teachers:
        if settings.cache is None and settings.top_k is None:
            settings.top_k = 0 if exact else usual_top_k(settings)


class LayerEntry(NamedTuple):
    """An entry of `loss.hidden_layers`. A negative index counts from the last layer."""

    student: int
    teacher: int | None  # None stands for the one that corresponds to the student's


def _layer_entry(entry: Any) -> LayerEntry:
    if type(entry) is int:  # not `isinstance`, to which a bool is an int
        return LayerEntry(entry, None)
    if isinstance(entry, list) and [type(layer) for layer in entry] == [int, int]:
        return LayerEntry(*entry)
    raise UserError(
        f"loss.hidden_layers: {entry!r} is neither a student's layer, such as 3, nor a pair, such as [3, 7]"
    )


def hidden_layers_of(config: Config) -> list[LayerEntry]:
    return [_layer_entry(entry) for entry in config.loss.hidden_layers]


def _why_no_states(config: Config) -> str | None:
    """Returns why the teacher gives no layer's states, as far as the config tells."""
    teacher = config.teacher
    if config.teachers:
        return "`teachers` names several models, and the layers are paired with those of one"
    if not teachers_of(config):
        return "there is no teacher"
    if teacher.cache is not None:
        return "teacher.cache holds only a top k"
    if teacher.url is not None:
        return "the server at teacher.url gives only log-probabilities"
    if teacher.engine == "transformers":
        return "teacher.engine=transformers gives only the last hidden states"
    if teacher.prompt_template is not None or teacher.system is not None:
        return "under teacher.prompt_template or teacher.system the two models read different tokens"
    if actors_score(config):
        return "in an async run the actors have the teacher, unless teacher.top_k=0"
    return None


def check_hidden_loss(config: Config) -> None:
    """Refuses a hidden-state loss that has no teacher to serve it. `config` has its top-k filled in."""
    if hidden_layers_of(config) and not config.loss.hidden_weight:
        raise UserError("loss.hidden_layers needs loss.hidden_weight. Set that, or loss.hidden_layers=[]")
    if config.loss.hidden_weight and (reason := _why_no_states(config)):
        raise UserError(
            f"loss.hidden_weight needs the hidden states of a live teacher's layers, but {reason}. "
            "Run one at teacher.path, or set loss.hidden_weight=0"
        )
