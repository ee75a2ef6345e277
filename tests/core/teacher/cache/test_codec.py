import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.core.teacher.cache.shards import MAX_VOCAB_ROWS, Codec


def random_top(seed, tokens, k, rows, sharpness):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(tokens, k + 1)) * sharpness
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    ids = np.stack([rows - 1 - rng.choice(rows if seed % 2 else k, k, replace=False) for _ in range(tokens)])
    return ids, -np.sort(-logprobs[:, :k]).astype(np.float32), logprobs[:, k].astype(np.float32)


@given(
    st.integers(0, 10**6),
    st.lists(st.integers(1, 5), min_size=1, max_size=3),
    st.integers(1, 40),
    st.sampled_from([61, 2**16, 2**16 + 1, 151_936, 262_145, MAX_VOCAB_ROWS]),
    st.sampled_from([0.1, 3, 40]),
    st.sampled_from([0.0, 3e-4, 0.05, 0.99]),
)
def test_a_round_trip_keeps_the_ids_and_the_mass(seed, lengths, k, rows, sharpness, min_prob):
    codec, tops = Codec(rows, min_prob), [random_top(seed + n, n, k, rows, sharpness) for n in lengths]
    ids, logprobs, tail = codec.decode([(len(top[0]), codec.encode(*top)) for top in tops])
    true_ids, true_logprobs, true_tail = (np.concatenate(parts) for parts in zip(*tops, strict=True))
    # Half a step of the code, in probability, and the same again for making rows sum to one.
    tolerance = 12 / 2**codec.code_bits + 1e-4
    for row in range(sum(lengths)):
        p = np.exp(true_logprobs[row].astype(np.float64))
        count = max(1, int((p >= max(min_prob, np.exp(-32))).sum()))
        assert ids[row].tolist() == [*true_ids[row, :count], *[-1] * (ids.shape[1] - count)]
        np.testing.assert_allclose(np.exp(logprobs[row, :count]), p[:count], atol=tolerance)
        true_rest = np.logaddexp.reduce([true_tail[row], *true_logprobs[row, count:]])
        assert abs(tail[row] - max(true_rest, -128)) < 0.01  # in logs: a tiny tail keeps its size
        assert abs(np.exp(logprobs[row, :count]).sum() + np.exp(tail[row]) - 1) < 1e-5


def test_a_micro_batch_without_targets():
    assert [len(part) for part in Codec(61, 0).decode([])] == [0, 0, 0]


def test_a_token_with_only_empty_slots_keeps_all_its_mass_in_the_tail():
    ids = np.array([[-1, -1], [7, -1], [-1, -1]])
    logprobs = np.where(ids < 0, -np.inf, np.log(0.75))
    codec = Codec(61, 0)
    found = codec.decode([(3, codec.encode(ids, logprobs, np.log([1, 0.25, 1])))])
    assert found.ids.tolist() == [[-1], [7], [-1]]
    np.testing.assert_allclose(np.exp(found.tail), [1, 0.25, 1], rtol=1e-3)
