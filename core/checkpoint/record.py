"""What a checkpoint says of the run that saved it. The fields' names are the stored keys, under `state.run`."""

from dataclasses import asdict, dataclass
from typing import Any

UNUSED_KEYS = {"restarts_data": False}  # version 2 of the format requires this


@dataclass(frozen=True)
class DataPosition:
    """How far a run has read."""

    rows: int  # in the endless stream of rows, all epochs together
    epoch_rows: int
    epoch_share: float  # of the present epoch. It finds the place again when the data is cut into other samples
    order: str  # a digest of which rows there are, and of their order


@dataclass(frozen=True)
class Fingerprints:
    """The content of one stage's inputs."""

    # By input: `data`, `val`, `model`, `model_config`, `teacher`, `teacher_config`, `cache`. None: it has no such
    # input. A name is absent if the content is not known.
    digests: dict[str, str | None]
    # The tokens of `data` were cut by these.
    max_seq_len: int
    window: int | None


@dataclass(frozen=True)
class Origin:
    """The checkpoint of another run that a branch set out from."""

    path: str
    step: int
    weights: str  # its `Checkpoint.identity`
    has_reference: bool  # whether the branch keeps that run's reference model in `reference/`


@dataclass(frozen=True)
class RunRecord:
    stage: int  # the index of the one that took the step
    last_step: int  # the length that had been asked for
    ended: bool  # before that, by a callback or because the actors ran dry
    lr: float | None  # at this step
    position: DataPosition
    inputs: list[Fingerprints]  # by stage
    best_on: str | None  # the digest of the validation set that `state.best` was scored on
    reference_folder: str | None  # in the run's folder, if the reference model is not `model.path`
    reference: str | None  # the digest of that folder's weights, if a loss used them
    accepted: list[dict[str, Any]]  # each change that `run.accept_changed` let pass: its `input` and its `step`
    origin: Origin | None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | UNUSED_KEYS

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "RunRecord":
        parts: dict[str, Any] = {
            "position": DataPosition(**stored["position"]),
            "inputs": [Fingerprints(**stage) for stage in stored["inputs"]],
            "origin": Origin(**stored["origin"]) if stored["origin"] else None,
        }
        return RunRecord(**{key: value for key, value in stored.items() if key not in UNUSED_KEYS} | parts)
