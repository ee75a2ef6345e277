"""How the schema declares a key, and how a value is checked against that declaration."""

import copy
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

from stillhouse.core.utils.errors import UserError

AUTO = "auto"


class Range(NamedTuple):
    """The numbers that a key takes. NaN fails every comparison, so no range holds it."""

    wording: str  # completes "KEY must be …"
    holds: Callable[[float], bool]


POSITIVE = Range("positive", lambda value: 0 < value < math.inf)
NON_NEGATIVE = Range("zero or more", lambda value: 0 <= value < math.inf)
FRACTION = Range("from 0 to 1", lambda value: 0 <= value <= 1)
FRACTION_BELOW_ONE = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
FRACTION_ABOVE_ZERO = Range("above 0 and at most 1", lambda value: 0 < value <= 1)


def at_least(minimum: int) -> Range:
    return Range(f"at least {minimum}", lambda value: value >= minimum)


def up_to(limit: int, lower: Range = POSITIVE) -> Range:
    """Bounds a size that would cost time or memory before anything could notice that it is absurd."""
    return Range(f"{lower.wording} and at most {limit:,}", lambda value: lower.holds(value) and value <= limit)


@dataclass(frozen=True)
class Setting:
    """What the schema says of one key, beside its type and default."""

    meaning: str
    range: Range | None = None
    choices: tuple[str, ...] = ()
    # For a key that lists entries, each either a string or a section: the dataclass of such a section.
    # OmegaConf has no such union, so the field's own type says `Any`.
    entry: type | None = None
    # For a key that is `auto` or a positive number, and so `Any` too: the number's type.
    size_type: type[int] | type[float] | None = None

    def check(self, key: str, value: Any) -> None:
        """Refuses a value, or any item of a list, that is outside the choices or the range. None means unset."""
        for item in as_list(value):
            if item is None:
                continue
            if self.choices and item not in self.choices:
                raise UserError(f"{key} cannot be {item!r}. Choose from: {', '.join(self.choices)}")
            if self.range is not None and not self.range.holds(item):
                raise UserError(f"{key} must be {self.range.wording}, not {item}")


def setting(
    default: Any, meaning: str, *, range: Range | None = None, choices: tuple[str, ...] = (), entry: type | None = None
) -> Any:
    """Returns the dataclass field of one key. Each config gets its own copy of a list or dict default."""
    metadata = {"setting": Setting(meaning, range=range, choices=choices, entry=entry)}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def auto_size(size_type: type[int] | type[float], meaning: str) -> Any:
    """Returns the dataclass field of a key that is `auto`, its default, or a positive number."""
    return field(default=AUTO, metadata={"setting": Setting(meaning, size_type=size_type)})


def setting_of(key_field: Field[Any]) -> Setting:
    return key_field.metadata["setting"]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Key(NamedTuple):
    """One key of one config: where its value is, and what the schema says of it."""

    dotted: str  # such as `model.lora.rank`
    section: Any  # the dataclass that holds the value
    name: str  # such as `rank`
    setting: Setting

    @property
    def value(self) -> Any:
        return getattr(self.section, self.name)


def walk_keys(section: Any, prefix: str = "") -> Iterator[Key]:
    """Yields every key of a config or of a section, in the schema's order. It does not enter lists."""
    for key_field in fields(section):
        dotted = prefix + key_field.name
        value = getattr(section, key_field.name)
        if is_dataclass(value):
            yield from walk_keys(value, f"{dotted}.")
        else:
            yield Key(dotted, section, key_field.name, setting_of(key_field))


def all_keys(config: Any) -> Iterator[Key]:
    """Yields the keys of a whole config, with those of its named teachers and its parameter groups."""
    yield from walk_keys(config)
    for name, teacher in config.teachers.items():
        yield from walk_keys(teacher, f"teachers.{name}.")
    for group in config.optim.groups:
        yield from walk_keys(group, "optim.groups.")


def as_single_teachers_key(key: str) -> str:
    """Returns `teacher.path` for `teachers.NAME.path`. Any other key stays as it is."""
    return re.sub(r"^teachers\.[^.]+\.", "teacher.", key)


def parse_sizes(config: Any) -> None:
    """Turns the value of each `auto_size` key into `auto` or a number of its type, in place."""
    for key in all_keys(config):
        if key.setting.size_type is not None:
            setattr(key.section, key.name, _parse_size(key.dotted, key.value, key.setting.size_type))


def _parse_size(key: str, value: Any, size_type: type[int] | type[float]) -> int | float | str:
    if value is None or value == AUTO:
        return AUTO
    try:
        # Through text, since `${oc.env:...}` gives a number as text, and `int(2.5)` would not complain.
        number = size_type(str(value))
    except ValueError:
        wanted = "a whole number" if size_type is int else "a number"
        raise UserError(f"{key} must be auto or {wanted}, not {value!r}") from None
    if not POSITIVE.holds(number):
        raise UserError(f"{key} must be positive, not {value}")
    return number
