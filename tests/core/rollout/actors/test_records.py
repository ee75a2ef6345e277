import numpy as np
import pytest
import safetensors.numpy

from stillhouse.core.rollout.actors.folder import RolloutDir, read_verified
from stillhouse.core.rollout.actors.records import BadRecord, RecordSpec, decode_record, encode_record
from tests.support.records import FIXTURE, record_bytes

SPEC = RecordSpec(2, 1.0, 16, 61, ["low_ids"], 2, 1.0)


def test_a_format_1_record_still_reads():
    """Never regenerate the fixture."""
    (path,) = FIXTURE.iterdir()
    group = decode_record(read_verified(path), SPEC)
    assert (group.prompt, [done.ids for done in group.completions]) == ([5, 6], [[7, 2], [8, 9, 10]])
    assert group.rewards.tolist() == [[1], [0]] and group.teacher["ids"].tolist() == [[3, 4]] * 5
    assert [done.truncated for done in group.completions] == [False, True] and group.completions[0].logprobs == [-4, -4]


def turns_of(*contents):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)]


OUTCOME = {"first_turn": 1, "calls": 0, "failed_calls": 0, "end": "answer"}
EPISODES = [
    OUTCOME | {"messages": turns_of("a", "b", "c", "d"), "turns": 2},
    OUTCOME | {"messages": turns_of("a", "b", "c", "d"), "turns": 2, "end": "max_new_tokens"},
]
# The second episode's history is rewritten before its last turn.
TURNS = {"turns": np.array([[2, 1, 1], [4, 2, 1], [2, 0, 1], [1, 2, 2]]), "context_ids": np.array([20, 21, 22, 23, 24])}


def test_a_format_2_record_of_episodes_still_reads():
    """Never regenerate the fixture."""
    (path,) = (FIXTURE.parent / "format-2").iterdir()
    group = decode_record(read_verified(path), SPEC)
    rollouts = group.rollouts(temperature=1.0)
    assert [each.input_ids.tolist() for each in rollouts] == [[5, 6, 20, 7, 21, 22, 2], [5, 6, 8], [5, 23, 24, 9, 10]]
    assert [(each.number, each.completion_ids) for each in rollouts] == [(0, [7, 2]), (1, [8]), (1, [9, 10])]
    assert [len(each.teacher_scores["ids"]) for each in rollouts] == [2, 1, 2]
    assert group.completions[1].outcome.end == "max_new_tokens" and group.completions[1].truncated
    assert decode_record(encode_record(group, SPEC), SPEC).completions == group.completions


@pytest.mark.parametrize(
    ("episodes", "change", "message"),
    [
        (EPISODES[:1], {}, "not one for each completion"),
        ([EPISODES[0], {}], {}, "lacks one of messages"),
        ([EPISODES[0], EPISODES[1] | {"turns": 1}], {}, "do not fit its messages"),
        ([EPISODES[0], EPISODES[1] | {"messages": [7]}], {}, "lacks a role or content"),
        (EPISODES, {"turns": None}, "has no turns"),
        (EPISODES, {"context_ids": np.arange(4)}, "its context_ids is"),
        (EPISODES, {"turns": TURNS["turns"] + [1, 0, 0]}, "keeps more tokens than there are"),
        (EPISODES, {"turns": TURNS["turns"] * [1, 1, 2]}, "do not add up"),
        (EPISODES, {"turns": TURNS["turns"] * [1, 6, 1], "context_ids": np.arange(30)}, "too long"),
    ],
)
def test_the_learner_validates_episodes(episodes, change, message):
    with pytest.raises(BadRecord, match=message):
        decode_record(record_bytes({"version": 2, "episodes": episodes}, **TURNS | change), SPEC)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.array([7, 2, 8, 9, 61])}, "ids are out of range"),
        ({"ids": np.array([7.0, 2, 8, 9, 10])}, "its ids is float64"),
        ({"lengths": np.array([5])}, "its lengths is"),
        ({"lengths": np.array([5, 0])}, "empty or too long"),
        ({"prompt_ids": np.arange(14)}, "empty or too long"),
        ({"logprobs": np.full(5, np.nan)}, "no log-probabilities"),
        ({"logprobs": np.full(5, 0.3)}, "no log-probabilities"),
        ({"rewards": None}, "has no rewards"),
        ({"rewards": np.array([[1], [np.inf]])}, "infinite"),
        ({"teacher_ids": np.full((5, 2), 3)}, "repeated"),
        ({"teacher_tail_logprob": np.full(5, -0.1)}, "do not sum to one"),
        ({"gold_ids": np.array([5, 6])}, "has no gold_labels"),
        ({"about": {"temperature": 0.7}}, "temperature is 0.7"),
        ({"about": {"version": 3}}, "version is 3"),
        ({"about": {"rewards": ["other"]}}, "rewards is"),
    ],
)
def test_the_learner_validates_records(change, message):
    with pytest.raises(BadRecord, match=message):
        decode_record(record_bytes(**change), SPEC)


@pytest.mark.parametrize(
    "content", [b"", b"{}", record_bytes()[:-3], safetensors.numpy.save({"a": np.ones(1)})], ids=len
)
def test_other_files_are_not_records(content):
    with pytest.raises(BadRecord, match="not a safetensors file"):
        decode_record(content, SPEC)


def test_claims_past_the_checkpoint_come_back_and_the_others_never_do(tmp_path):
    rollout_dir = RolloutDir(tmp_path)
    rollout_dir.create()
    store = rollout_dir.store
    for step in (1, 2, 10):
        store.put(0, bytes([step]))
        store.claim(store.ready()[0], step)
    for _ in range(2):
        store.recover(2)
        assert list(map(read_verified, store.ready())) == [bytes([10])]
