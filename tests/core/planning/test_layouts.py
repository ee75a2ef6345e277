import pytest

from stillhouse.core.checkpoint.hf.models import random_model, with_lora
from stillhouse.core.config.loading import make_config
from stillhouse.core.planning.estimator import Estimator
from stillhouse.core.planning.layout import Layout, ParallelDims
from stillhouse.core.planning.workload import Workload

MODEL = {"model.path": "llama-tiny", "model.init": "random", "data.train": "rows.jsonl"}
DPO = {"loss.dpo_weight": 1.0}
GRPO = {"loss.policy_weight": 1.0, "rollout.mode": "colocated", "rollout.samples_per_prompt": 2}
GRPO |= {"rollout.rewards": [{"name": "my.py:reward"}]}


def weight_bytes(settings, term_inputs):
    config = make_config(MODEL | settings)
    spec = with_lora(random_model("llama-tiny", None, "model.path", {}, 0), config.model.lora, 0).spec
    job = Workload(config, spec, term_inputs=term_inputs)
    return Estimator(job).resident_bytes(Layout(ParallelDims(1)), 0)["weights"]


@pytest.mark.parametrize(
    ("settings", "term_inputs", "copies"),
    [
        ({}, None, 1),
        (DPO, None, 2),
        (GRPO | {"loss.grpo.kl_weight": 0.1}, None, 2),
        (GRPO | {"loss.grpo.kl_weight": 0.0}, None, 1),
        (DPO | {"model.lora.rank": 4}, None, 1),  # the base is the reference
        (DPO, [], 1),
        ({}, [["reference_logprobs"]], 2),
    ],
)
def test_a_reference_model_is_a_second_copy_of_the_weights(settings, term_inputs, copies):
    assert weight_bytes(settings, term_inputs) == copies * weight_bytes(settings, [])


def test_only_a_term_that_takes_logits_adds_a_chunk_of_whole_rows_which_tp_does_not_divide():
    spec = random_model("qwen3-1.7b", None, "model.path", {}, 0).spec

    def head_bytes(term, tp):
        config = make_config(MODEL | {"loss.terms": [term], "model.recompute": ["layer"]})
        return (
            Estimator(Workload(config, spec)).student.peak(Layout(ParallelDims(tp, tp), recompute=("layer",)), 0).head
        )

    for tp in (1, 2):
        added = head_bytes(lambda student_logits: 0, tp) - head_bytes(lambda logprobs, **others: 0, tp)
        assert added == pytest.approx(7 * 1024 * spec.vocab * 4)
