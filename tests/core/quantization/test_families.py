"""Every family is rounded, trains, and is exported so that transformers loads the same weights."""

import json
import re

import pytest
import torch

from stillhouse.core.api import Engine, Model, open_mesh
from stillhouse.core.checkpoint.hf.models import open_model
from tests.core.model.test_families import SHIPPED, param
from tests.support.engines import as_samples, weights_of
from tests.support.int4 import fitting, is_on_grid
from tests.support.oracle import load_reference, target_logits
from tests.support.runs import stored
from tests.support.tiny import token_rows

UNROUNDED = re.compile(
    r"visual|embed|wte|wpe|lm_head|router|\.gate\.weight|expert_gate|per_layer|conv1d|conv\.conv|bias"
)
# transformers loads neither GPT-2's projections nor these families' stacks of experts in packed form.
PARTLY_PACKED = ("gpt2", "gpt_oss", "gemma4", "granite4_experts", "qwen3_vl_moe")


def trained_and_exported(folder, export):
    rows = token_rows()
    with open_mesh(device="cpu") as mesh:
        engine = Engine(Model.from_pretrained(folder, mesh, quantize_aware="int4"), optim={"lr": 1e-2})
        engine.forward_backward(as_samples(rows))
        engine.optim_step()
        engine.export(export)
        return weights_of(engine), torch.cat(engine.forward(as_samples(rows)).logprobs)


def assert_readers_agree(export, weights, logprobs):
    logits, labels = target_logits(load_reference(export), token_rows())
    torch.testing.assert_close(
        logits.log_softmax(1).gather(1, labels[:, None])[:, 0].float(), logprobs, atol=2e-3, rtol=0
    )
    read_back = open_model(str(export), None, "model.path").weights()
    for name, weight in weights.items():
        assert torch.equal(read_back[name].read_rows(), weight), name


@pytest.mark.parametrize("family", [param(name) for name in SHIPPED])
def test_family(zoo, tmp_path, caplog, family):
    weights, logprobs = trained_and_exported(fitting(zoo, family), tmp_path / "export")
    assert "stay in 16 bits" not in caplog.text
    projections = [name for name, weight in weights.items() if weight.ndim > 1 and not UNROUNDED.search(name)]
    input_major = [name for name in projections if family == "gpt2" or (family == "gpt_oss" and "experts" in name)]
    for name in projections:
        assert is_on_grid(weights[name].mT if name in input_major else weights[name]), name
    assert_readers_agree(tmp_path / "export", weights, logprobs)

    unpacked = stored(tmp_path / "export").keys() & projections
    assert bool(unpacked) == ("in packed form" in caplog.text) == (family in PARTLY_PACKED)
    assert family == "gpt2" or all(weights[name].ndim == 3 for name in unpacked)


@pytest.mark.parametrize(
    ("family", "changes", "misfit"),
    [
        ("llama", {"intermediate_size": 37}, "down_proj"),
        ("qwen3_moe", {"moe_intermediate_size": 13}, "experts.0.down_proj"),
        ("mixtral", {"hidden_size": 24, "head_dim": 16}, "q_proj"),
    ],
)
def test_a_width_that_does_not_fit_stays_unrounded(zoo, tmp_path, caplog, family, changes, misfit):
    weights, logprobs = trained_and_exported(fitting(zoo, family, **changes), tmp_path / "export")
    assert re.search(f"projections stay in 16 bits.*{misfit}", caplog.text)
    assert json.loads((tmp_path / "export/config.json").read_text())["quantization_config"]
    assert_readers_agree(tmp_path / "export", weights, logprobs)
