"""A prompt group as a safetensors file. docs/async.md describes the format."""

import json
import struct
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from stillhouse.core.data.rows import NO_TARGET
from stillhouse.core.inference.sampler import Completion
from stillhouse.core.model.pack import Image
from stillhouse.core.rollout.groups import PromptGroup

FORMAT = "stillhouse-rollout"
VERSION = 1


class BadRecord(Exception):
    """What is wrong with a record."""


@dataclass(frozen=True)
class Terms:
    """What the learner expects of every record. Published with each model version."""

    samples_per_prompt: int
    temperature: float
    max_seq_len: int
    vocab_rows: int
    rewards: list[str]
    teacher_top_k: int  # 0: records carry no scores
    teacher_temperature: float

    @property
    def stated(self) -> dict[str, Any]:
        """What a record must say of itself, because its tensors cannot show it."""
        stated: dict[str, Any] = {"temperature": self.temperature} | ({"rewards": self.rewards} if self.rewards else {})
        return stated | ({"teacher_temperature": self.teacher_temperature} if self.teacher_top_k else {})


def encode_record(group: PromptGroup, terms: Terms, identity: str) -> bytes:
    done = group.completions
    tensors = {
        "prompt_ids": np.array(group.prompt, np.int32),
        "lengths": np.array([len(completion.ids) for completion in done], np.int32),
        "truncated": np.array([completion.truncated for completion in done]),
        "ids": np.concatenate([completion.ids for completion in done]).astype(np.int32),
        "logprobs": np.concatenate([completion.logprobs for completion in done]).astype(np.float32),
    }
    tensors |= {"rewards": group.rewards} if terms.rewards else {}
    tensors |= {f"teacher_{name}": v.astype(np.int32) if name == "ids" else v for name, v in group.teacher.items()}
    tensors["decode_steps"] = np.array([group.decode_steps])
    if group.gold is not None:
        tensors |= {"gold_ids": group.gold[0], "gold_labels": group.gold[1]}
    about = {"format": FORMAT, "version": VERSION, "id": identity, "model_version": group.version, **terms.stated}
    about |= {name: list(map(asdict, own)) for name in ("images", "gold_images") if (own := getattr(group, name))}
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    return safetensors.numpy.save(contiguous, {"record": json.dumps(about)})


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise BadRecord(fault)


def _open(content: bytes, terms: Terms) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    try:
        tensors = safetensors.numpy.load(content)
        header = json.loads(content[8 : 8 + struct.unpack_from("<Q", content)[0]])
        about = dict(json.loads(header["__metadata__"]["record"]))
    except Exception:  # the library's own errors, and those of whatever a foreign header holds
        raise BadRecord("it is not a safetensors file with a record entry in its metadata") from None
    for key, value in ({"format": FORMAT, "version": VERSION} | terms.stated).items():
        _require(about.get(key) == value, f"its {key} is {about.get(key)!r}, not {value!r}")
    _require(type(about.get("model_version")) is int, "it has no model_version")
    return tensors, about


def _images(listed: Any, tokens: int) -> list[Image]:
    try:
        images = [
            Image(str(i["path"]), str(i["digest"]), int(i["height"]), int(i["width"]), int(i["start"])) for i in listed
        ]
    except (TypeError, KeyError, ValueError):
        raise BadRecord("its images lack a path, digest, height, width or start") from None
    bounds = [0, *(bound for image in images for bound in (image.start, image.stop)), tokens]
    _require(
        bounds == sorted(bounds) and all(min(i.height, i.width) > 0 for i in images), "its images do not fit its ids"
    )
    return images


def decode_record(content: bytes, terms: Terms) -> PromptGroup:
    tensors, about = _open(content, terms)

    def take(name: str, kinds: str, *shape: int | None) -> np.ndarray:
        _require(name in tensors, f"it has no {name}")
        found = tensors[name]
        fits = found.ndim == len(shape) and all(size in (None, n) for size, n in zip(shape, found.shape, strict=False))
        _require(fits and found.size and found.dtype.kind in kinds, f"its {name} is {found.dtype} {list(found.shape)}")
        return found

    def ids(name: str, *shape: int | None, empty: int = 0) -> np.ndarray:
        found = take(name, "iu", *shape).astype(np.int64)
        _require((((found >= 0) & (found < terms.vocab_rows)) | (found == empty)).all(), f"its {name} are out of range")
        return found

    def logprobs(name: str, *shape: int, may_be_zero: bool = False) -> np.ndarray:
        found = take(name, "f", *shape).astype(np.float32)
        _require(
            (found < 1e-3).all() and (may_be_zero or np.isfinite(found).all()), f"its {name} are no log-probabilities"
        )
        return found

    count, prompt = terms.samples_per_prompt, ids("prompt_ids", None)
    lengths = take("lengths", "iu", count).astype(np.int64)
    _require(
        lengths.min() > 0 and lengths.max() <= terms.max_seq_len - len(prompt), "a completion is empty or too long"
    )
    tokens, cuts = int(lengths.sum()), lengths.cumsum()[:-1]
    columns = np.split(ids("ids", tokens), cuts), np.split(logprobs("logprobs", tokens), cuts)
    rows = zip(*columns, take("truncated", "biu", count), strict=True)
    completions = [Completion(own.tolist(), scores.tolist(), bool(truncated)) for own, scores, truncated in rows]
    rewards = take("rewards", "fiu", count, len(terms.rewards)) if terms.rewards else np.empty((count, 0))
    _require(not np.isinf(rewards).any(), "a reward is infinite")
    group = PromptGroup(prompt.tolist(), completions, rewards.astype(np.float64), version=about["model_version"])
    group.images = _images(about.get("images", ()), len(prompt))
    if "decode_steps" in tensors:
        group.decode_steps = float(take("decode_steps", "fiu", 1)[0])
    if "gold_ids" in tensors:
        gold = ids("gold_ids", None)
        group.gold_images = _images(about.get("gold_images", ()), len(gold))
        group.gold = gold, ids("gold_labels", len(gold), empty=NO_TARGET)
        _require(
            len(gold) <= terms.max_seq_len and group.gold[1][0] == NO_TARGET,
            "its gold sample is too long, or all target",
        )
    if k := terms.teacher_top_k:
        top, scores = ids("teacher_ids", tokens, k, empty=-1), logprobs("teacher_logprobs", tokens, k, may_be_zero=True)
        tail, ordered = logprobs("teacher_tail_logprob", tokens, may_be_zero=True), np.sort(top)
        _require(not ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(), "a teacher id is repeated")
        mass = (np.exp(scores) * (top >= 0)).sum(1) + np.exp(tail)
        _require(np.abs(mass - 1).max() < 0.02, "the teacher's top-k and tail do not sum to one")
        own = logprobs("teacher_label_logprobs", tokens)
        group.teacher = {"ids": top, "logprobs": scores, "tail_logprob": tail, "label_logprobs": own}
    return group
