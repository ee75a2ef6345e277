"""Writes rollout records as another engine would: from docs/formats.md, with no Stillhouse code."""

import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors.numpy

FIXTURE = Path(__file__).parents[1] / "core/rollout/format-1"


def record_bytes(about=(), **changes):
    tensors = {
        "prompt_ids": np.array([5, 6]),
        "lengths": np.array([2, 3]),
        "truncated": np.array([False, True]),
        "ids": np.array([7, 2, 8, 9, 10]),
        "logprobs": np.full(5, -4.0),
        "rewards": np.array([[1.0], [0.0]]),
        "teacher_ids": np.array([[3, 4]] * 5),
        "teacher_logprobs": np.log([[0.5, 0.3]] * 5),
        "teacher_tail_logprob": np.log([0.2] * 5),
        "teacher_label_logprobs": np.log([0.01] * 5),
    } | changes
    record = {"format": "stillhouse-rollout", "version": 1, "id": "a", "model_version": 0, "temperature": 1.0}
    record |= {"rewards": ["low_ids"], "teacher_temperature": 1.0} | dict(about)
    return safetensors.numpy.save({k: v for k, v in tensors.items() if v is not None}, {"record": json.dumps(record)})


def put_record(folder, content, version=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".writing").write_bytes(content)
    return (folder / ".writing").rename(folder / f"v{version}-{hashlib.sha256(content).hexdigest()[:32]}.safetensors")
