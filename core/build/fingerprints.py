"""Fingerprints the content of a run's inputs, to compare them with a checkpoint's, and from rank to rank."""

import hashlib
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stillhouse.core.build.inputs import Inputs
from stillhouse.core.build.opening import open_datasets
from stillhouse.core.build.teacher import TeacherInputs
from stillhouse.core.checkpoint.fingerprint import digest_of, is_in_files, remembered, value_digests, weights_digest
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.hf.surgery import with_vision_carried
from stillhouse.core.checkpoint.index import CARRIED
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import Config
from stillhouse.core.config.teacher_rules import SELF, VIEW_KEYS, needs_rows
from stillhouse.core.config.validation import rewards_of, terms_of
from stillhouse.core.data.dataset import Dataset
from stillhouse.core.data.tokens.store import store_root
from stillhouse.core.teacher.cache.manifest import INCIDENTAL_KEYS, teacher_names
from stillhouse.core.teacher.data_parallel import ModelFiles
from stillhouse.core.utils.errors import UserError, on_main_rank
from stillhouse.core.utils.files import writing
from stillhouse.core.utils.user_sources import sources_of_function
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.groups import Group

UNKNOWN = "unknown"  # a digest that equals no input's
# What messages call each digest. A name's first word is the input that `run.accept_changed` knows it by.
DESCRIPTIONS = {
    "data": "data.train, or the way it is tokenized",
    "val": "the validation set (data.val)",
    "test": "data.test",
    "model": "the weights of the base model (model.path)",
    "model_config": "the config.json of the base model (model.path)",
    "model_values": "the weights of the base model (model.path)",
    "teacher": "the weights of the teacher (teacher.path)",
    "teacher_values": "the weights of the teacher (teacher.path)",
    "teacher_config": "the config.json of the teacher (teacher.path)",
    "cache": "the teacher cache (teacher.cache)",
    "code": "your own code (loss.terms, rollout.rewards, tools, an environment, an optimizer or a family)",
    "reference": "the weights of the reference model",
}


@dataclass(frozen=True)
class Fingerprints:
    """The content of one stage's inputs."""

    # The names are those of `DESCRIPTIONS`. None means that there is no such input, and an unknown one is absent.
    digests: dict[str, str | None]
    # The tokens of `data` were cut by these.
    max_seq_len: int
    window: int | None


def _essential(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a model's config without the keys that say nothing of its logits."""
    kept = {key: value for key, value in config.items() if key not in INCIDENTAL_KEYS}
    return {key: _essential(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _weights_digest(model: Pretrained, weights: Tensors, init: str) -> str:
    """Returns a digest of the stored weights. Random ones are left out, as their last bits depend on the machine."""
    if init == "random" and not any(map(is_in_files, weights.values())):
        return "random"
    kept = {name: tensor for name, tensor in weights.items() if is_in_files(tensor) or not model.spec.in_adapter(name)}
    if not model.spec.carries_others:  # what it carries changes no result, and a stored digest does not cover it
        kept = {name: tensor for name, tensor in kept.items() if not name.startswith(CARRIED)}
    return weights_digest(with_vision_carried(kept, model.spec))


def model_digests(inputs: Inputs) -> dict[str, str | None]:
    student = inputs.student
    weights = _weights_digest(student, student.weights(), inputs.config.model.init)
    return {"model": weights, "model_config": digest_of(_essential(student.config))}


def _digests_of_one(teacher: TeacherInputs) -> dict[str, str | None]:
    manifest = teacher.manifest
    model = teacher.model
    settings = teacher.settings
    cache = digest_of([manifest.identity.hex(), manifest.precision, manifest.quantize]) if manifest else None
    if model is None:
        return {"teacher": None, "teacher_config": None, "cache": cache}
    config_digest = digest_of(_essential(model.config))
    if teacher.reader_digest is not None:
        config_digest = digest_of([config_digest, teacher.reader_digest])
    digests = {"teacher_config": config_digest, "cache": cache}
    if not teacher.has_local_weights:  # a server tells nothing of its weights
        return digests | {"teacher": digest_of(teacher_names(teacher.config)[0])}
    # A teacher that only the actors run is not downloaded for this.
    is_on_disk = model.folder is not None and model.folder.is_local and any(model.folder.path.glob("*model*"))
    if teacher.kind == "live" or is_on_disk:
        init = teacher.config.model.init if settings.path == SELF else settings.init
        weights = model.weights()
        digests["teacher"] = (
            _weights_digest(teacher.native, weights, init) if teacher.native else weights_digest(weights)
        )
    return digests


def teacher_digests(inputs: Inputs) -> dict[str, str | None]:
    """Returns the digests of the teachers' weights, configs and caches. Each covers all teachers, or is absent."""
    by_teacher = {teacher.name: _digests_of_one(teacher) for teacher in inputs.teachers}
    if "" in by_teacher:
        return by_teacher[""]
    digests: dict[str, str | None] = {}
    for kind in ("teacher", "teacher_config", "cache"):
        if all(kind in own for own in by_teacher.values()):
            present = sorted((name, own[kind]) for name, own in by_teacher.items() if own[kind] is not None)
            digests[kind] = digest_of(present) if present else None
    return digests


def _rows_digest(dataset: Dataset) -> str | None:
    """Returns a digest of the rows and of which teacher scores each, or None if the dataset keeps no rows."""
    if not dataset.keeps_rows:
        return None
    routes = [part.source.teacher for part in dataset.parts]
    return digest_of([hashlib.sha256(dataset.row_keys.tobytes()).hexdigest(), routes])


def view_digest(inputs: Inputs) -> str | None:
    """Returns a digest of which teacher reads what in the training data, for actors to compare with their learner."""
    if not needs_rows(inputs.config):
        return None
    keys = {each.name: [getattr(each.settings, key) for key in (*VIEW_KEYS, "top_k")] for each in inputs.teachers}
    return digest_of([sorted(keys.items()), _rows_digest(inputs.datasets["train"])])


def dataset_digest(dataset: Dataset | None, inputs: Inputs) -> str | None:
    if dataset is None:
        return None
    tokens = dataset.fingerprint(inputs.kind.has_rollouts)
    rows = _rows_digest(dataset)
    return tokens if rows is None else digest_of([tokens, rows])


def _values_digest(model: Pretrained | ModelFiles, config: Config) -> str | None:
    """Returns a digest of every stored value. The sampled digest has the tensors' names, so this one needs none."""
    stored = model.stored()
    if not stored:
        return None
    return remembered(store_root(config.data), stored, "values", lambda: digest_of(sorted(set(value_digests(stored)))))


def _teacher_values(inputs: Inputs) -> dict[str, str | None]:
    """Returns a digest of every value of the teachers that this process runs, unless it runs none."""
    running = [teacher for teacher in inputs.teachers if teacher.kind == "live" and teacher.has_local_weights]
    digests = {teacher.name: _values_digest(teacher.model, inputs.config) for teacher in running if teacher.model}
    return {"teacher_values": digest_of(digests)} if digests else {}


def code_digest(names: Iterable[str | None]) -> str:
    """Returns a digest of the source of those functions that are the user's own."""
    return digest_of([sources_of_function(name) for name in names if name and ":" in name])


def _deciding_functions(inputs: Inputs) -> list[str | None]:
    """Returns the names of the functions that decide what training does. Callbacks and metrics only watch it."""
    config = inputs.config
    names = [term.name for term in terms_of(config)] + [reward.name for reward in rewards_of(config)]
    families = [config.model.family, *(teacher.settings.family for teacher in inputs.teachers if teacher.native)]
    return [*names, *inputs.optimizers, *families, *config.rollout.tools, config.rollout.environment]


def fingerprint_stages(stages: Sequence[Inputs], reads_model: bool = True) -> list[Fingerprints]:
    """Returns the fingerprints of each stage's inputs. Without `reads_model`, the student's rows are only sampled."""
    first = stages[0]
    model = model_digests(first)  # no stage can change it
    if reads_model:
        model["model_values"] = _values_digest(first.student, first.config)
    by_teachers: dict[str, dict[str, str | None]] = {}  # most stages share their teachers
    fingerprints = []
    for inputs in stages:
        splits = {"data": "train", "val": "val", "test": "test"}
        digests = {name: dataset_digest(inputs.datasets.get(split), inputs) for name, split in splits.items()}
        teachers = repr([(each.name, each.settings, each.kind, each.is_aligned) for each in inputs.teachers])
        if teachers not in by_teachers:
            by_teachers[teachers] = teacher_digests(inputs) | _teacher_values(inputs)
        digests |= model | by_teachers[teachers]
        if inputs.kind.trains:
            digests["code"] = code_digest(_deciding_functions(inputs))
        fingerprints.append(Fingerprints(digests, inputs.config.model.max_seq_len, inputs.config.data.window))
    return fingerprints


def training_data_at(inputs: Inputs, max_seq_len: int, window: int | None) -> Dataset:
    """Returns the training data as other lengths would cut it, to tell a change of length from one of content."""
    config = inputs.config
    if (max_seq_len, window) == (config.model.max_seq_len, config.data.window):
        return inputs.datasets["train"]
    earlier = replace(
        config, model=replace(config.model, max_seq_len=max_seq_len), data=replace(config.data, window=window)
    )
    return open_datasets(replace(inputs, config=earlier), ["train"])["train"]


def changed_digests(saved: Fingerprints, present: Fingerprints, inputs: Inputs) -> list[str]:
    """Returns the names of the digests that differ. One that either side does not know is passed over."""
    digests = dict(present.digests)
    if digests["data"] != saved.digests["data"]:
        digests["data"] = dataset_digest(training_data_at(inputs, saved.max_seq_len, saved.window), inputs)
    return [name for name, digest in digests.items() if saved.digests.get(name, digest) != digest]


def check_ranks_agree(stages: Sequence[dict[str, Any]], ranks: Group) -> None:
    """Refuses ranks that read different files or settings. `stages` has this rank's digests and settings, by name."""
    first, *others = gather_objects(stages, ranks)
    for rank, other in enumerate(others, start=1):
        if len(other) != len(first):
            raise UserError(f"Rank {rank} has other stages than rank 0. Give every rank the same config")
        for ours, theirs in zip(first, other, strict=True):
            for name in ours:
                if theirs.get(name, ours[name]) != ours[name]:
                    raise UserError(
                        f"Rank {rank} differs from rank 0 in {DESCRIPTIONS.get(name, name)}. "
                        "Give every node the same config and the same copy of each file"
                    )


def check_ranks_share(folder: Path, ranks: Group, key: str) -> None:
    """Refuses a `folder` in which some rank cannot see a file that the first makes. `key` is its config key."""
    if ranks.size == 1:
        return

    probe = folder / gather_objects(f".shared-{uuid.uuid4().hex}", ranks)[0]
    on_main_rank(ranks, writing(folder)(probe.touch))
    is_seen = gather_objects(probe.exists(), ranks)
    on_main_rank(ranks, writing(folder)(probe.unlink))
    if not all(is_seen):
        raise UserError(
            f"{key} {folder} is not shared: rank {is_seen.index(False)} does not see what rank 0 writes there. "
            f"Put {key} on a file system that all nodes share"
        )
