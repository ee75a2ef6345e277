"""What some families' layers do, in the corners that the suite of all families does not reach."""

import pytest
import torch

from stillhouse.core.checkpoint.hf.models import random_model
from stillhouse.core.inference.decoder import Decoder, DecoderLimits
from stillhouse.core.inference.rollout_engine import Request, Sampling
from stillhouse.core.inference.sampler import sample
from stillhouse.core.model import transformer
from stillhouse.core.model.skip_connections import StageBoundary
from stillhouse.kernels.decode.draw_torch import SamplingParams
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.layer.ops import rope, select_kernels
from stillhouse.parallel.mesh import Mesh
from tests.support.bf16_step import assert_step_as_precise_as_transformers
from tests.support.heads import interpreted
from tests.support.models import assert_same_logits, build_model
from tests.support.runs import PROBE, refusal, stored
from tests.support.tiny import token_rows


@pytest.mark.parametrize("family", ["olmo3", "gemma4_text"])
def test_with_more_ranks_than_kv_heads(bench, family):
    """The wide norm must count a shared head once, and shared keys get a part of their gradient on each rank."""
    model = bench.zoo(family, num_key_value_heads=2)
    bench.check_parity({"model.path": model, "parallel.tp": 3}, 3, tolerance=5e-5)


def test_carried_tensors_cross_from_a_stage_that_does_not_train(bench):
    settings = {"model.path": bench.zoo("gemma4_text"), "parallel.pp": 3, "model.activation_offloading": True}
    patterns = ["per_layer_model_projection", "per_layer_projection_norm"]
    settings["model.freeze"] = {"vocab": True, "all_but_last_n_layers": 4, "patterns": patterns}
    frozen = "|".join(["embed_tokens", r"layers\.[01]\.", *patterns])
    bench.check_parity(settings, 3, frozen=frozen, tolerance=5e-5)


def test_a_message_holds_only_what_is_still_to_be_read(zoo):
    spec = build_model(zoo("gemma4_text")).spec
    windowed_kv, full_kv, layer_input = 2 * 3 * 8, 2 * 3 * 16, 15  # layer 4 reads 2's keys, and 3 and 5 read 1's
    widths = [StageBoundary(spec, Mesh(), first_layer).width - spec.hidden for first_layer in (1, 3, 5, 6)]
    assert widths == [5 * layer_input, 3 * layer_input + windowed_kv + full_kv, layer_input + full_kv, 0]


def test_layers_that_share_keys_share_a_cache(zoo):
    assert list(build_model(zoo("gemma4_text")).empty_states(1, 1, torch.device("cpu"))) == [0, 1, 2]


@interpreted
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_the_rope_kernels_take_queries_without_keys(backend):
    torch.manual_seed(0)
    q, weight = torch.randn(3, 2, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    angles, grad = torch.randn(3, 1, 4), torch.randn(3, 2, 8)
    table, kernels = torch.cat([angles.cos(), angles.sin()], 1), select_kernels(backend, q.device)
    found, _, _ = rope(q, 0, table, weight, weight.detach(), NormSettings(1e-6, 0.0), kernels)
    turned = torch.complex(*torch.rms_norm(q, [8], weight, 1e-6).chunk(2, 2)) * torch.exp(1j * angles)
    expected = torch.cat([turned.real, turned.imag], 2)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, (q, weight), grad) for out in (found, expected)))


def test_small_heads_do_not_take_the_path_that_large_ones_force(zoo, monkeypatch):
    def choose(spec, *_):
        return "maths" if max(attention.head_dim for attention in spec.attention_specs) > 8 else "sdpa"

    def noting(name, attend):
        return lambda *given: (calls.append(name), attend(*given))[1]

    calls = []
    monkeypatch.setattr(transformer, "choose_path", choose)
    monkeypatch.setattr(transformer, "PATHS", {name: noting(name, path) for name, path in transformer.PATHS.items()})
    assert_same_logits(zoo("gemma4_text"))
    assert calls == ["sdpa", "maths"] * 3


def test_longrope_goes_by_each_samples_own_length(bench):
    rows = [{"input_ids": list(range(3, 3 + n)), "labels": list(range(3, 3 + n))} for n in (18, 19, 5, 30)]
    bench.check_parity({"model.path": bench.zoo("phi3"), "train.micro_batch_tokens": 72}, rows=rows, tolerance=5e-5)


def test_sampling_past_the_change_of_rope_is_refused(zoo):
    limits = DecoderLimits(rows=1, length=19, new_tokens=9, cache_bytes=2**30, prefill_tokens=12)
    decoder = Decoder(build_model(zoo("phi3")), limits)
    message = refusal(sample, decoder, [Request([3], 9, [(0,)])], Sampling(SamplingParams(1.0), frozenset()))
    assert "longrope" in message and "model.max_seq_len=18" in message


def test_added_tokens_get_rows_in_both_embeddings(bench):
    tokens = [f"<new-{number}>" for number in range(4)]
    run = bench.train({"model.path": bench.zoo("gemma4_text"), "model.add_tokens": tokens})
    assert stored(run / "final")["model.embed_tokens_per_layer.weight"].shape == (64, 6 * 15)
    assert_same_logits(run / "final")


def test_settings_by_layer_follow_a_change_of_depth(zoo):
    smollm3 = random_model(str(zoo("smollm3")), None, "model.path", {"depth": 8}, seed=0).spec
    assert [attention.rope is None for attention in smollm3.attention_specs] == [False, False, False, True] * 2
    gemma4 = random_model(str(zoo("gemma4_text")), None, "model.path", {"depth": 8}, seed=0).spec
    assert [attention.head_dim for attention in gemma4.attention_specs] == [8, 16] * 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", ["gemma4_text", "olmo3", "granite", "ministral3"])
def test_bf16_is_as_precise_as_transformers(bench, family, device):
    model, rows = bench.zoo(family), token_rows()
    settings = {"model.path": model, "data.train": bench.file(rows), "run.device": device, "run.precision": "bf16"}
    assert_step_as_precise_as_transformers(bench.train(settings | PROBE), model, rows)
