"""A sample, as users hand it to the engine, and the form in which the packer and the teachers read many of them."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.rows.types import NO_TARGET, Message
from stillhouse.core.data.tokens.encoding import KEY_BYTES
from stillhouse.core.data.tokens.prompts import Prompt, SourceRow
from stillhouse.core.data.tokens.store import row_key, sample_key
from stillhouse.core.data.tokens.text_format import TextFormat
from stillhouse.core.model.batch import Image
from stillhouse.core.utils.errors import UserError, first_line


@dataclass(eq=False)
class Sample:
    """One sequence to train on. Ids, labels and tensors may be lists, NumPy arrays or PyTorch tensors.

    Args:
        input_ids: The tokens, `[length]`.
        labels: The target at the place of each token, or -100 where there is none. As in transformers they are not
            shifted, and the first is ignored, since nothing predicts it.
        tensors: Your own values by token, each `[length, ...]` and in line with `labels`. A loss term takes one by
            its name, and gets the rows of the targets. GRPO reads `advantages`, `sampler_logprobs` and `policy_mask`.
        teacher: The name of the teacher that scores it, if the engine has several.
        is_gold: Whether it is a prompt's own answer beside rollouts. Only `loss.gold_ce_weight` trains on it then.
        images: Its images, as `read_samples` placed them.
        row: The row that `read_samples` made it from, for a teacher that has its own prompt or tokenizer.
        prompt: What `Engine.generate` continues, if `read_samples` read the row as a prompt.
    """

    input_ids: Any
    labels: Any
    tensors: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    teacher: str = ""
    is_gold: bool = False
    images: Sequence[Image] = field(default=(), repr=False)
    row: SourceRow | None = field(default=None, repr=False)
    prompt: Prompt | None = field(default=None, repr=False)

    @property
    def columns(self) -> dict[str, Any]:
        """The columns of its row, such as the answer that a reward compares with."""
        return self.row.columns if self.row else {}


@dataclass(eq=False, kw_only=True)
class Rollout(Sample):
    """A prompt with a sampled completion or episode. The sampled tokens are the targets.

    `tensors` has their `sampler_logprobs`. It has the arguments of `Sample`, and these.

    Args:
        temperature: The temperature at which it was sampled. 0 is greedy.
        truncated: Whether it reached its limit without a stop token.
        text: The completion as text, without the stop token. Of an episode, it is the last turn's words. It is None
            for a model without a tokenizer.
        number: Which of the call's completions it is. Where the chat template rewrites an episode's history, several
            rollouts in a row have the same.
        messages: An episode's whole chat, with its calls and their results. It is None without tools or an environment.
        reward: What the environment's `get_reward` gave for the episode, if it has one.
        teacher_scores: The teacher's scores with a row for each target, if an actor has run the teacher.
    """

    temperature: float
    truncated: bool = False
    text: str | None = None
    number: int = 0
    messages: list[Message] | None = field(default=None, repr=False)
    reward: float | None = None
    teacher_scores: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)

    @property
    def completion_ids(self) -> list[int]:
        """The sampled tokens, with the stop token if one came."""
        return [int(label) for label in self.labels if label != NO_TARGET]


class SampleList:
    """Samples in memory, read as a `Dataset` is. Their ids, labels and tensors are NumPy arrays."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self.lengths = np.array([len(sample.input_ids) for sample in samples], np.int64)
        self.target_counts = np.array([np.count_nonzero(sample.labels != NO_TARGET) for sample in samples], np.int64)

    def ids(self, index: int) -> np.ndarray:
        return self.samples[index].input_ids

    def labels(self, index: int) -> np.ndarray:
        return self.samples[index].labels

    def images(self, index: int) -> Sequence[Image]:
        return self.samples[index].images

    def target_values(self, index: int, name: str) -> np.ndarray:
        """Returns the rows of a sample's tensor that belong to its targets."""
        sample = self.samples[index]
        return sample.tensors[name][sample.labels != NO_TARGET]

    @cached_property
    def keys(self) -> np.ndarray:
        return np.array([self._key(sample) for sample in self.samples], f"S{KEY_BYTES}")

    @cached_property
    def row_keys(self) -> np.ndarray:
        keys = [row_key(self._key(sample), self.row(index).to_bytes()) for index, sample in enumerate(self.samples)]
        return np.array(keys, f"S{KEY_BYTES}")

    @staticmethod
    def _key(sample: Sample) -> bytes:
        return sample_key(sample.input_ids, sample.labels != NO_TARGET, sample.images)

    @cached_property
    def teacher_names(self) -> np.ndarray:
        return np.array([sample.teacher for sample in self.samples], dtype=object)

    def row(self, index: int) -> SourceRow:
        row = self.samples[index].row
        assert row is not None, "whoever makes the list gives each sample a row, if a teacher needs one"
        return row

    def is_rollout(self, index: int) -> bool:
        """Says whether the sample's targets were sampled, and so are not its row's answer."""
        return "sampler_logprobs" in self.samples[index].tensors

    def describe(self, index: int) -> str:
        if not self.is_rollout(index):
            return f"samples[{index}]"
        sampled = self.target_counts[index]
        return f"a rollout ({self.lengths[index] - sampled:,} tokens of prompt, and {sampled:,} sampled)"

    def checksums(self) -> list[int]:
        """Returns a checksum of each sample, by which ranks make sure that they were given the same."""
        checksums = []
        for sample in self.samples:
            names = sorted(sample.tensors)
            checksum = zlib.crc32(repr((sample.teacher, sample.is_gold, names, self._key(sample))).encode())
            for values in (sample.labels, *(sample.tensors[name] for name in names)):
                checksum = zlib.crc32(values.tobytes(), checksum)
            checksums.append(checksum)
        return checksums


# Numbered samples.
Samples = Dataset | SampleList


class Selection(NamedTuple):
    """The samples of one call to the engine. A dataset's stay on disk until they are read."""

    dataset: Samples
    indices: Sequence[int]

    @staticmethod
    def of(samples: Sequence[Sample]) -> "Selection":
        """Selects all of `samples`, whose values are NumPy arrays."""
        return Selection(SampleList(samples), range(len(samples)))

    @property
    def lengths(self) -> np.ndarray:
        return self.dataset.lengths[list(self.indices)]

    @property
    def target_counts(self) -> np.ndarray:
        return self.dataset.target_counts[list(self.indices)]

    @property
    def in_memory(self) -> list[Sample]:
        """The `Sample` objects, of which a dataset has none. Only they can have tensors, or be gold."""
        return [self.dataset.samples[index] for index in self.indices] if isinstance(self.dataset, SampleList) else []

    @property
    def is_gold(self) -> np.ndarray:
        """[samples] Whether each is a prompt's own answer beside rollouts."""
        return np.array([sample.is_gold for sample in self.in_memory] or [False] * len(self.indices), bool)


def _as_array(values: Any, name: str) -> np.ndarray:
    """Returns a user's list, array or tensor of numbers as an array. `name` says where it is, for a message."""
    try:
        if isinstance(values, torch.Tensor):
            values = values.detach().cpu()
            values = values.float() if values.is_floating_point() else values  # NumPy has no bf16
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{name} must be a list, an array or a tensor of numbers: {first_line(error)}") from None
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name} must hold numbers, and it is {values!r:.60}")
    return array


@dataclass(frozen=True)
class SampleChecker:
    """Holds a user's samples to what an engine can take, and names the first that it cannot."""

    vocab_rows: int  # ids and labels must be below this
    max_length: int
    teachers: Collection[str]  # the names of those under `teachers`
    sees_images: bool
    text_format: TextFormat

    def checked(self, samples: Any) -> list[Sample]:
        """Returns copies whose values are NumPy arrays, so that the caller may change the originals."""
        if isinstance(samples, Sample | str | Mapping) or not hasattr(samples, "__iter__"):
            raise UserError(f"samples must be a list of Sample, not a {type(samples).__name__}")
        checked = [self._checked(sample, f"samples[{index}]") for index, sample in enumerate(samples)]
        if not checked:
            raise UserError("samples is empty. Give at least one Sample")
        return checked

    def token_ids(self, values: Any, name: str) -> np.ndarray:
        """Returns a sequence of ids as an array."""
        ids = self._integers(values, name)
        if len(ids) > self.max_length:
            raise UserError(
                f"{name} has {len(ids):,} tokens, and the most is {self.max_length:,}. "
                "Cut it, or raise the model's max_seq_len if it has that many positions"
            )
        self._check_range(ids, np.ones(len(ids), bool), name)
        return ids

    def ids_and_labels(self, sample: Sample, name: str) -> tuple[np.ndarray, np.ndarray]:
        ids = self.token_ids(sample.input_ids, f"{name}.input_ids")
        labels = self._integers(sample.labels, f"{name}.labels")
        if len(labels) != len(ids):
            raise UserError(
                f"{name} has {len(ids)} input_ids and {len(labels)} labels. "
                f"Give a label for each token, unshifted, and {NO_TARGET} where there is no target"
            )
        self._check_range(labels, labels != NO_TARGET, f"{name}.labels")
        labels[0] = NO_TARGET
        return ids, labels

    def check_images(self, images: Sequence[Image], name: str) -> None:
        if images and not self.sees_images:
            raise UserError(
                f"{name} has images, and the engine was made without the model's vision encoder. "
                "Read such rows with read_samples before you make the Engine, which then builds it"
            )

    def _checked(self, sample: Any, name: str) -> Sample:
        if not isinstance(sample, Sample):
            raise UserError(f"{name} is a {type(sample).__name__}. Give a Sample(input_ids, labels)")
        ids, labels = self.ids_and_labels(sample, name)
        if not isinstance(sample.tensors, Mapping):
            raise UserError(f"{name}.tensors must be a dict by name, not a {type(sample.tensors).__name__}")
        tensors = {
            key: self._by_token(values, len(ids), f"{name}.tensors[{key!r}]") for key, values in sample.tensors.items()
        }
        needs_no_name = len(self.teachers) == 1 and not sample.teacher
        if self.teachers and sample.teacher not in self.teachers and not needs_no_name:
            fault = f"names the teacher {sample.teacher!r}" if sample.teacher else "names no teacher"
            raise UserError(f"{name} {fault}. Set its `teacher` to one of {', '.join(self.teachers)}")
        self.check_images(sample.images, name)
        row = sample.row or SourceRow({}, chat=None, text_format=self.text_format)  # as for a row of `input_ids`
        return replace(sample, input_ids=ids, labels=labels, tensors=tensors, row=row)

    @staticmethod
    def _integers(values: Any, name: str) -> np.ndarray:
        array = _as_array(values, name)
        if array.ndim != 1:
            raise UserError(f"{name} must have the shape [length], and it has {list(array.shape)}")
        if not len(array):
            raise UserError(f"{name} is empty")
        if array.dtype.kind not in "iu":
            raise UserError(f"{name} must hold integers, not {array.dtype}")
        return array.astype(np.int64)

    def _check_range(self, ids: np.ndarray, is_id: np.ndarray, name: str) -> None:
        outside = np.flatnonzero(is_id & ((ids < 0) | (ids >= self.vocab_rows)))
        if len(outside):
            place = outside[0]
            raise UserError(f"{name}[{place}] is {ids[place]}, and the vocabulary's ids are 0 to {self.vocab_rows - 1}")

    @staticmethod
    def _by_token(values: Any, length: int, name: str) -> np.ndarray:
        array = _as_array(values, name)
        if array.shape[:1] != (length,):
            raise UserError(
                f"{name} has the shape {list(array.shape)}. It needs a row for each of the sample's {length} tokens"
            )
        return array.astype({"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64))
