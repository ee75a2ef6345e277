import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from stillhouse.core.build import opening
from stillhouse.core.config.schema import TeacherConfig
from stillhouse.core.teacher.data_parallel import ScoreOptions
from stillhouse.core.teacher.hf_model import HFScorer, open_hf_model
from stillhouse.core.teacher.view import TeacherSequence
from stillhouse.kernels.head.vocabulary import CHUNK_ROWS
from stillhouse.kernels.matmul import ONEDNN_MIN_ELEMENTS
from tests.support.data import read_splits
from tests.support.foreign import FOREIGN, write_foreign, write_remote
from tests.support.runs import refusal
from tests.support.tiny import token_rows

CPU = torch.device("cpu")
OPTIONS = ScoreOptions(top_k=5, temperature=2.0, vocab_rows=60)  # of the model's 61
SEQUENCES = [TeacherSequence(np.array(row["input_ids"]), np.array(row["labels"])) for row in token_rows()]


def load(folder, options=OPTIONS, **settings):
    return HFScorer(open_hf_model(TeacherConfig(str(folder), **settings)), options, CPU, torch.float32, 160)


def assert_scores_as_its_own_logits(scorer, folder):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, attn_implementation="eager")
    all_scores = scorer.score(SEQUENCES, with_states=scorer.head is not None)
    for sequence, scores in zip(SEQUENCES, all_scores, strict=True):
        with torch.no_grad():
            logits = model(input_ids=torch.from_numpy(sequence.ids)[None]).logits[0, sequence.targets - 1, :60]
        values, ids = (logits.double() / 2).log_softmax(1).sort(1, descending=True)
        labels = torch.from_numpy(sequence.labels[sequence.targets])
        assert torch.equal(scores.top.ids, ids[:, :5])
        found = torch.column_stack([scores.top.logprobs, scores.top.tail_logprob, scores.label_logprobs])
        expected = torch.column_stack([values[:, :5], values[:, 5:].logsumexp(1), values[ids == labels[:, None]]])
        torch.testing.assert_close(found.double(), expected, atol=1e-5, rtol=0)
        if scorer.head is not None:
            rebuilt = scores.hidden @ scorer.head.weight.T
            cap = scorer.head.softcap
            torch.testing.assert_close(cap * (rebuilt / cap).tanh() if cap else rebuilt, logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "extras"),
    [("gptj", ", a bias"), ("cohere", ", scale 0.3"), ("gemma2", ", cap 5"), ("mamba", ""), ("opt", "")],
)
def test_a_plain_head_goes_into_the_fused_top_k(tmp_path, family, extras):
    scorer = load(write_foreign(tmp_path, family))
    assert scorer.choice.describe() == f"hidden states into the fused top-k{extras}"
    assert scorer.max_length == (128 if family == "opt" else None)
    assert_scores_as_its_own_logits(scorer, tmp_path)


@pytest.mark.parametrize(
    ("logits", "way"),
    [
        ("self.lm_head(hidden).clamp(max=50)", "in chunks"),  # the trial's own logits never reach that
        ("self.lm_head(hidden) * torch.linspace(1, 2, 61)", "in chunks"),
        ("self.lm_head(hidden) + hidden[..., :1] * torch.linspace(1, 2, 61)", "a sequence at a time"),
        ("hidden @ self.lm_head.weight.T", "a sequence at a time"),
        ("self.lm_head(hidden * input_ids.shape[1])", "a sequence at a time"),  # padding would change it
    ],
)
def test_any_other_head_gives_its_own_logits(tmp_path, monkeypatch, logits, way):
    monkeypatch.setitem(CHUNK_ROWS, "cpu", 3)
    scorer = load(write_remote(tmp_path, logits), trust_remote_code=True)
    assert scorer.choice.describe() == f"its own logits, {way}"
    assert scorer.head is None
    assert_scores_as_its_own_logits(scorer, tmp_path)


def test_a_rope_that_depends_on_the_length_sees_no_padding(tmp_path):
    factors = {"short_factor": [1.0, 1.0], "long_factor": [4.0, 9.0], "original_max_position_embeddings": 13}
    rope = {"rope_type": "longrope", "rope_theta": 10.0, "factor": 2.0, **factors}
    assert_scores_as_its_own_logits(load(write_foreign(tmp_path, "cohere", rope_parameters=rope)), tmp_path)


def test_a_batch_holds_little_padding(tmp_path):
    scorer = load(write_foreign(tmp_path, "opt"))
    shapes = []
    scorer.forward.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    lengths = [5, 60, 30, 6, 58, 59, 25, 24]
    scorer.score([TeacherSequence(np.arange(length), np.arange(length)) for length in lengths])
    assert shapes == [(2, 60), (1, 58), (2, 30), (1, 24), (2, 6)]  # at most 160 tokens, of which 10 are padding


def test_projections_that_are_wide_enough_for_onednn(tmp_path):
    width = ONEDNN_MIN_ELEMENTS // FOREIGN["opt"]["hidden_size"] + 1
    assert_scores_as_its_own_logits(load(write_foreign(tmp_path, "opt", ffn_dim=width)), tmp_path)


def test_hidden_states_alone(tmp_path):
    scores = load(write_foreign(tmp_path, "opt"), replace(OPTIONS, top_k=0)).score(SEQUENCES[:1])[0]
    assert scores.top is None
    assert scores.hidden.shape == (len(SEQUENCES[0].targets), FOREIGN["opt"]["hidden_size"])


def test_remote_code_runs_only_on_request(tmp_path):
    write_remote(tmp_path, "self.lm_head(hidden)")
    (tmp_path / "odd.py").write_text("raise SystemExit('it ran')")
    assert "set teacher.trust_remote_code=true" in refusal(load, tmp_path)


@pytest.mark.parametrize(("is_trusted", "expected"), [(False, "NO"), (True, None)])
def test_hub_kernels_are_fetched_only_on_request(bench, monkeypatch, is_trusted, expected):
    """The switch must be set before the student's config is read."""
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"})
    open_student = opening.open_student
    switches = []

    def note_and_open(*arguments):
        switches.append(os.environ.get("USE_HUB_KERNELS"))
        return open_student(*arguments)

    monkeypatch.setattr(opening, "open_student", note_and_open)
    teacher = {"teacher.path": bench.zoo(), "teacher.engine": "transformers", "teacher.trust_remote_code": is_trusted}
    read_splits(bench, teacher)
    assert switches == [expected]


def test_what_is_no_whole_causal_model_is_refused(tmp_path):
    assert "later tokens change its scores" in refusal(load, write_foreign(tmp_path / "bert", "bert"))
    AutoConfig.for_model("t5").save_pretrained(tmp_path / "t5")
    assert "is a t5, which is no causal language model" in refusal(load, tmp_path / "t5")

    folder = write_foreign(tmp_path / "gptj", "gptj")
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.bias"]
    save_file(weights, folder / "model.safetensors")
    assert "has no tensor lm_head.bias" in refusal(load, folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "unheard_of"}))
    assert "transformers cannot run" in refusal(load, folder)


@pytest.mark.parametrize(("top_k", "world", "layout"), [(8, 1, {}), (0, 2, {"parallel.tp": 2})])
def test_auto_runs_a_family_that_we_lack(bench, tmp_path, caplog, top_k, world, layout):
    caplog.set_level("INFO", "stillhouse")
    teacher = {"teacher.path": write_foreign(tmp_path / "teacher", "gptj"), "teacher.top_k": top_k}
    bench.check_parity(teacher | layout, world)
    assert world > 1 or "teacher.engine=auto chose transformers" in caplog.text
