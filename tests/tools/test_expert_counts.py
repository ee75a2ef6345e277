"""What a layer's experts move outside their matmuls, at published widths."""

import pytest

from stillhouse.tools.benchmarks.counts import expert_rows, meta_model


@pytest.mark.parametrize(("name", "per_token", "hidden"), [("qwen3-30b-a3b", 8, 2048), ("gpt-oss-20b", 4, 2880)])
def test_each_row_moves_once_and_biases_move_nothing(name, per_token, hidden):
    router, dispatch, projections = expert_rows(name, meta_model(name), tokens=8192)
    token_bytes = 2 * hidden
    one_way = (1 + per_token) * token_bytes  # a token, and its rows
    assert dispatch["kernels"] == 5
    assert dispatch["forward_bytes_per_token"] == pytest.approx(2 * one_way, rel=0.01)
    # The weights' gradient reads the experts' results again.
    assert dispatch["backward_bytes_per_token"] == pytest.approx(2 * one_way + per_token * token_bytes, rel=0.01)

    assert projections["kernels"] == 6
    assert projections["forward_bytes_per_token"] == projections["backward_bytes_per_token"] == 0
    assert router["forward_bytes_per_token"] < 2 * token_bytes, "the tokens were copied to fp32"
    assert router["backward_bytes_per_token"] < 3 * token_bytes
