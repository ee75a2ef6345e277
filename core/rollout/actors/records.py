"""A rollout record: one prompt group as a safetensors file. docs/formats.md has the format.

Any engine may write records, so the reader checks every tensor. In the shapes below, a group has n completions with
T sampled tokens in all, end to end, and the teacher gives k ids for each of those.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import numpy as np
import safetensors.numpy

from stillhouse.core.checkpoint.tensors import HEADER_LENGTH
from stillhouse.core.data.rows.types import NO_TARGET
from stillhouse.core.data.sample import Sample
from stillhouse.core.episodes.episode import Episode, Outcome, Turn
from stillhouse.core.inference.rollout_engine import Completion
from stillhouse.core.model.batch import Image
from stillhouse.core.monitoring.metrics import EPISODE_ENDS
from stillhouse.core.rollout.groups import PromptGroup

FORMAT = "stillhouse-rollout"
VERSION = 2
READABLE_VERSIONS = (1, VERSION)  # version 2 only adds the parts of episodes, so version 1 needs no migration

# The dtypes that a tensor may have, as NumPy's `dtype.kind` letters.
INTEGERS = "iu"
FLOATS = "f"
NUMBERS = FLOATS + INTEGERS
FLAGS = "b" + INTEGERS

ANY_SIZE = None  # in an expected shape
NO_TEACHER_ID = -1  # pads a token's top-k
LOGPROB_LIMIT = 1e-3  # rounding may leave a certain token's log-probability just above zero
MASS_TOLERANCE = 0.02  # how far from one a token's teacher probabilities may sum
# What an entry of the metadata's `episodes` has. The environment's reward is among the record's `rewards`.
OUTCOME_TYPES = {"messages": list, "first_turn": int, "turns": int, "calls": int, "failed_calls": int, "end": str}


class BadRecord(Exception):
    """A record cannot be used. The message says why, and calls the record "it"."""


@dataclass(frozen=True)
class RecordSpec:
    """Says what the learner expects of every record. Each model version publishes these fields, by these names."""

    samples_per_prompt: int
    temperature: float
    max_seq_len: int
    vocab_rows: int
    rewards: list[str]  # the names of the reward functions
    teacher_top_k: int  # 0: records carry no teacher scores
    teacher_temperature: float

    @property
    def stated(self) -> dict[str, Any]:
        """The fields that a record must state in its metadata, because its tensors cannot show them."""
        stated: dict[str, Any] = {"temperature": self.temperature}
        if self.rewards:
            stated["rewards"] = self.rewards
        if self.teacher_top_k:
            stated["teacher_temperature"] = self.teacher_temperature
        return stated


def _episodes_of(group: PromptGroup) -> list[Episode]:
    return [completion for completion in group.completions if isinstance(completion, Episode)]


def _record_tensors(group: PromptGroup, spec: RecordSpec) -> dict[str, np.ndarray]:
    completions = group.completions
    tensors = {
        "prompt_ids": np.array(group.prompt, np.int32),
        "lengths": np.array([len(completion.ids) for completion in completions], np.int32),  # [n]
        "truncated": np.array([completion.truncated for completion in completions]),  # [n]
        "ids": np.concatenate([completion.ids for completion in completions]).astype(np.int32),  # [T]
        "logprobs": np.concatenate([completion.logprobs for completion in completions]).astype(np.float32),  # [T]
        "decode_steps": np.array([group.decode_steps]),
    }
    if turns := [turn for episode in _episodes_of(group) for turn in episode.turns]:
        tensors["turns"] = np.array([(turn.kept, len(turn.context), turn.length) for turn in turns], np.int32)
        if context := [token for turn in turns for token in turn.context]:
            tensors["context_ids"] = np.array(context, np.int32)
    if spec.rewards:
        tensors["rewards"] = group.rewards  # [n, reward functions]
    for name, scores in group.teacher.items():  # [T, k] or [T]
        tensors[f"teacher_{name}"] = scores.astype(np.int32) if name == "ids" else scores
    if group.gold is not None:
        tensors["gold_ids"] = group.gold.input_ids
        tensors["gold_labels"] = group.gold.labels
    return {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}


def encode_record(group: PromptGroup, spec: RecordSpec) -> bytes:
    """Returns a record's bytes. Equal groups need different identities, or they would get the same file name."""
    metadata = {"format": FORMAT, "version": VERSION, "id": group.identity, "model_version": group.version}
    metadata |= spec.stated
    if episodes := _episodes_of(group):
        metadata["episodes"] = [{key: getattr(each.outcome, key) for key in OUTCOME_TYPES} for each in episodes]
    if group.images:
        metadata["images"] = [asdict(image) for image in group.images]
    if group.gold and group.gold.images:
        metadata["gold_images"] = [asdict(image) for image in group.gold.images]
    return safetensors.numpy.save(_record_tensors(group, spec), {"record": json.dumps(metadata, default=str)})


class _RecordReader:
    """Reads a record's metadata and tensors. Each method returns one part, or raises `BadRecord`."""

    def __init__(self, content: bytes, vocab_rows: int) -> None:
        self._vocab_rows = vocab_rows
        try:
            self._tensors = safetensors.numpy.load(content)
            # The library gives the metadata of a file, but not of bytes.
            (header_length,) = HEADER_LENGTH.unpack_from(content)
            header = json.loads(content[HEADER_LENGTH.size : HEADER_LENGTH.size + header_length])
            self.metadata = dict(json.loads(header["__metadata__"]["record"]))
        except Exception:  # the library's own errors, and those of whatever a foreign header holds
            raise BadRecord("it is not a safetensors file with a record entry in its metadata") from None

    def has(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, dtype_kinds: str, shape: Sequence[int | None]) -> np.ndarray:
        """Returns a tensor that is not empty, and has `shape` and one of the `dtype_kinds`."""
        if not self.has(name):
            raise BadRecord(f"it has no {name}")
        tensor = self._tensors[name]
        has_shape = tensor.ndim == len(shape) and all(
            expected in (ANY_SIZE, size) for expected, size in zip(shape, tensor.shape, strict=True)
        )
        if not has_shape or tensor.size == 0 or tensor.dtype.kind not in dtype_kinds:
            raise BadRecord(f"its {name} is {tensor.dtype} {list(tensor.shape)}")
        return tensor

    def token_ids(self, name: str, shape: Sequence[int | None], padding: int | None = None) -> np.ndarray:
        """Returns a tensor of ids, as int64. Each is in the vocabulary, or is `padding`."""
        ids = self.tensor(name, INTEGERS, shape).astype(np.int64)
        is_valid = (ids >= 0) & (ids < self._vocab_rows)
        if padding is not None:
            is_valid |= ids == padding
        if not is_valid.all():
            raise BadRecord(f"its {name} are out of range")
        return ids

    def logprobs(self, name: str, shape: Sequence[int], allow_minus_inf: bool = False) -> np.ndarray:
        """Returns a tensor of log-probabilities, as fp32."""
        logprobs = self.tensor(name, FLOATS, shape).astype(np.float32)
        is_valid = logprobs < LOGPROB_LIMIT  # false for NaN too
        if not allow_minus_inf:
            is_valid &= np.isfinite(logprobs)
        if not is_valid.all():
            raise BadRecord(f"its {name} are no log-probabilities")
        return logprobs

    def images(self, key: str, token_count: int) -> list[Image]:
        """Returns the images listed under `key`, which must lie in order and apart within `token_count` tokens."""
        try:
            images = [_image_from_json(entry) for entry in self.metadata.get(key, ())]
        except (TypeError, KeyError, ValueError):
            raise BadRecord("its images lack a path, digest, height, width or start") from None
        previous_stop = 0
        for image in images:
            has_area = image.height > 0 and image.width > 0
            if not has_area or image.start < previous_stop or image.stop > token_count:
                raise BadRecord("its images do not fit its ids")
            previous_stop = image.stop
        return images


def _image_from_json(entry: Any) -> Image:
    return Image(
        path=str(entry["path"]),
        digest=str(entry["digest"]),
        height=int(entry["height"]),
        width=int(entry["width"]),
        start=int(entry["start"]),
    )


def _check_metadata(metadata: dict[str, Any], spec: RecordSpec) -> None:
    version = metadata.get("version")
    expected = {"format": FORMAT, "version": version if version in READABLE_VERSIONS else VERSION} | spec.stated
    for key, value in expected.items():
        if metadata.get(key) != value:
            raise BadRecord(f"its {key} is {metadata.get(key)!r}, not {value!r}")
    if type(metadata.get("model_version")) is not int:  # `isinstance` would let a bool through
        raise BadRecord("it has no model_version")


def _read_outcome(entry: Any) -> Outcome:
    if not isinstance(entry, dict) or any(type(entry.get(key)) is not kind for key, kind in OUTCOME_TYPES.items()):
        raise BadRecord(f"an entry of its episodes lacks one of {', '.join(OUTCOME_TYPES)}")
    outcome = Outcome(**{key: entry[key] for key in OUTCOME_TYPES})
    for message in outcome.messages:
        if not (isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str | list)):
            raise BadRecord("a message of its episodes lacks a role or content")
    answers = sum(message["role"] == "assistant" for message in outcome.completion)
    if outcome.first_turn < 1 or not 0 < outcome.turns == answers or outcome.end not in EPISODE_ENDS:
        raise BadRecord("an episode's first_turn, turns or end do not fit its messages")
    return outcome


def _read_turns(record: _RecordReader, count: int) -> list[Turn]:
    kept, context_lengths, lengths = record.tensor("turns", INTEGERS, [count, 3]).astype(np.int64).T
    if kept.min() < 0 or context_lengths.min() < 0 or lengths.min() < 1:
        raise BadRecord("a turn is empty, or has a negative count")
    ends = np.cumsum(context_lengths)
    ids = record.token_ids("context_ids", [ends[-1]]) if ends[-1] else np.empty(0, np.int64)
    contexts = [context.tolist() for context in np.split(ids, ends[:-1])]
    return list(map(Turn, kept.tolist(), contexts, lengths.tolist()))


def _as_episodes(record: _RecordReader, group: PromptGroup, max_seq_len: int) -> list[Completion]:
    """Returns the group's completions, each with its turns and its outcome."""
    entries = record.metadata["episodes"]
    if not isinstance(entries, list) or len(entries) != len(group.completions):
        raise BadRecord("its episodes are not one for each completion")
    outcomes = list(map(_read_outcome, entries))
    all_turns = iter(_read_turns(record, sum(outcome.turns for outcome in outcomes)))
    episodes: list[Completion] = []
    for completion, outcome in zip(group.completions, outcomes, strict=True):
        turns = list(islice(all_turns, outcome.turns))
        length = len(group.prompt)
        for turn in turns:
            seen = turn.kept + len(turn.context)
            if turn.kept > length or not 0 < seen <= max_seq_len - turn.length:
                raise BadRecord("a turn keeps more tokens than there are, has no prompt, or is too long")
            length = seen + turn.length
        if sum(turn.length for turn in turns) != len(completion.ids):
            raise BadRecord("an episode's turns do not add up to its length")
        episodes.append(Episode(**vars(completion), turns=turns, outcome=outcome))
    return episodes


def _read_completions(record: _RecordReader, spec: RecordSpec, prompt_length: int) -> list[Completion]:
    lengths = record.tensor("lengths", INTEGERS, [spec.samples_per_prompt]).astype(np.int64)
    is_too_long = lengths.max() > spec.max_seq_len - prompt_length and "episodes" not in record.metadata
    if lengths.min() <= 0 or is_too_long:
        raise BadRecord("a completion is empty or too long")
    ends = np.cumsum(lengths)
    ids = np.split(record.token_ids("ids", [ends[-1]]), ends[:-1])
    logprobs = np.split(record.logprobs("logprobs", [ends[-1]]), ends[:-1])
    truncated = record.tensor("truncated", FLAGS, [spec.samples_per_prompt])
    return [Completion(ids[n].tolist(), logprobs[n].tolist(), bool(truncated[n])) for n in range(len(lengths))]


def _read_rewards(record: _RecordReader, spec: RecordSpec) -> np.ndarray:
    """Returns the rewards, `[n, reward functions]`. NaN stands for a function that had no opinion."""
    if not spec.rewards:
        return np.empty((spec.samples_per_prompt, 0))
    rewards = record.tensor("rewards", NUMBERS, [spec.samples_per_prompt, len(spec.rewards)])
    if np.isinf(rewards).any():
        raise BadRecord("a reward is infinite")
    return rewards.astype(np.float64)


def _read_gold_sample(record: _RecordReader, spec: RecordSpec) -> Sample:
    """Returns the record's gold sample: the prompt with its reference answer."""
    ids = record.token_ids("gold_ids", [ANY_SIZE])
    images = record.images("gold_images", len(ids))
    labels = record.token_ids("gold_labels", [len(ids)], padding=NO_TARGET)
    # The first token cannot be a target: nothing comes before it to predict it from.
    if len(ids) > spec.max_seq_len or labels[0] != NO_TARGET:
        raise BadRecord("its gold sample is too long, or all target")
    return Sample(ids, labels, is_gold=True, images=images)


def _read_teacher_scores(record: _RecordReader, token_count: int, top_k: int) -> dict[str, np.ndarray]:
    ids = record.token_ids("teacher_ids", [token_count, top_k], padding=NO_TEACHER_ID)
    logprobs = record.logprobs("teacher_logprobs", [token_count, top_k], allow_minus_inf=True)
    tail_logprob = record.logprobs("teacher_tail_logprob", [token_count], allow_minus_inf=True)

    sorted_ids = np.sort(ids, axis=1)
    equals_previous = sorted_ids[:, 1:] == sorted_ids[:, :-1]  # [T, k - 1]
    if (equals_previous & (sorted_ids[:, 1:] != NO_TEACHER_ID)).any():
        raise BadRecord("a teacher id is repeated")

    top_k_probs = np.where(ids == NO_TEACHER_ID, 0, np.exp(logprobs))  # [T, k]
    mass = top_k_probs.sum(1) + np.exp(tail_logprob)  # [T]
    if np.abs(mass - 1).max() >= MASS_TOLERANCE:
        raise BadRecord("the teacher's top-k and tail do not sum to one")

    label_logprobs = record.logprobs("teacher_label_logprobs", [token_count])
    return {"ids": ids, "logprobs": logprobs, "tail_logprob": tail_logprob, "label_logprobs": label_logprobs}


def decode_record(content: bytes, spec: RecordSpec) -> PromptGroup:
    """Returns the prompt group in a record's bytes. Raises `BadRecord` unless the record meets `spec`."""
    record = _RecordReader(content, spec.vocab_rows)
    _check_metadata(record.metadata, spec)
    prompt = record.token_ids("prompt_ids", [ANY_SIZE]).tolist()
    group = PromptGroup(
        prompt=prompt,
        completions=_read_completions(record, spec, len(prompt)),
        rewards=_read_rewards(record, spec),
        images=record.images("images", len(prompt)),
        version=record.metadata["model_version"],
        identity=record.metadata.get("id"),
    )
    if "episodes" in record.metadata:
        group.completions = _as_episodes(record, group, spec.max_seq_len)
    if record.has("decode_steps"):
        group.decode_steps = float(record.tensor("decode_steps", NUMBERS, [1])[0])
    if record.has("gold_ids"):
        group.gold = _read_gold_sample(record, spec)
    if spec.teacher_top_k:
        token_count = sum(len(completion.ids) for completion in group.completions)
        group.teacher = _read_teacher_scores(record, token_count, spec.teacher_top_k)
    return group
