"""The rules for `loss.hidden_weight` and `loss.hidden_layers`."""

from typing import Any, NamedTuple

from stillhouse.core.config.schema import Config
from stillhouse.core.config.teacher_rules import actors_score, teachers_of
from stillhouse.core.utils.errors import UserError


class LayerEntry(NamedTuple):
    """An entry of `loss.hidden_layers`. A negative index counts from the last layer."""

    student: int
    teacher: int | None  # None: the one that corresponds to the student's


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
