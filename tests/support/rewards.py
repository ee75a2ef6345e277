"""Reward functions that tests name in their configs."""

import json


def _score(ids):
    return None if sum(ids) % 5 == 1 else sum(ids) % 5 / 4


def logged(completion_ids, input_ids, labels, log, **others):
    """Leaves a line for each completion in the file that its row names."""
    for ids, whole, targets, path in zip(completion_ids, input_ids, labels, log, strict=True):
        with open(path, "a") as file:
            file.write(json.dumps({"prompt": whole[: targets.count(-100)], "ids": ids, "reward": _score(ids)}) + "\n")
    return list(map(_score, completion_ids))


def low_ids(completion_ids):
    return [sum(5 <= token < 10 for token in ids) / len(ids) for ids in completion_ids]


def constant(completions):
    return [0.35] * len(completions)


def broken(completions):
    raise KeyError("no such judge")
