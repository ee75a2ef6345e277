import numpy as np
import pytest
import safetensors.numpy

from stillhouse.core.rollout.actors.folder import RolloutDir, read_verified
from stillhouse.core.rollout.actors.records import BadRecord, RecordSpec, decode_record
from tests.support.records import FIXTURE, record_bytes

SPEC = RecordSpec(2, 1.0, 16, 61, ["low_ids"], 2, 1.0)


def test_a_format_1_record_still_reads():
    """Never regenerate the fixture."""
    (path,) = FIXTURE.iterdir()
    group = decode_record(read_verified(path), SPEC)
    assert (group.prompt, [done.ids for done in group.completions]) == ([5, 6], [[7, 2], [8, 9, 10]])
    assert group.rewards.tolist() == [[1], [0]] and group.teacher["ids"].tolist() == [[3, 4]] * 5
    assert [done.truncated for done in group.completions] == [False, True] and group.completions[0].logprobs == [-4, -4]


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
        ({"about": {"version": 2}}, "version is 2"),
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
