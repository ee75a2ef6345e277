"""No order of the engine's calls is a trap: drawn orders give what transformers and torch.optim give."""

import copy
import random

import pytest
import torch

from stillhouse.core.api import Engine, Model, open_mesh
from tests.support.engines import as_samples, gradients_of, on_ranks, weights_of
from tests.support.gradients import by_checkpoint_name
from tests.support.oracle import load_reference, reference_loss
from tests.support.runs import assert_close_tensors, stored
from tests.support.tiny import token_rows

LR = 0.01
EPS = 1e-3  # with a smaller one, AdamW magnifies the rounding of gradients near zero
PROMPT = [5, 6, 7]
RARE_CALLS = ["forward", "step_and_keep", "zero_grad", "gradient", "weight", "generate", "save", "load", "export"]
CALLS = RARE_CALLS * 2 + ["forward_backward"] * 10 + ["step"] * 4


def momentum(tensors):
    return torch.optim.SGD(tensors.values(), lr=1.0, momentum=0.9)


class BothTrainers:
    """Makes each call on an engine and on a transformers model, and compares what it returns."""

    def __init__(self, folder, mesh, optimizer, scratch, rng):
        optim = {"name": optimizer, "weight_decay": 0.0} | ({"eps": EPS} if optimizer == "adamw" else {})
        self.engine = Engine(Model.from_pretrained(folder, mesh), optim=optim, train={"micro_batch_tokens": 30})
        self.model = load_reference(folder)
        self.parameters = dict(self.model.named_parameters())
        if optimizer == "adamw":
            self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), eps=EPS, weight_decay=0.0)
        else:
            self.optimizer = optimizer(self.parameters)
        self.scratch = scratch
        self.rng = rng

    def _rows(self):
        return token_rows(self.rng.randint(1, 5), seed=self.rng.random())

    def _assert_close(self, ours, theirs):
        assert_close_tensors(ours, by_checkpoint_name(self.model, theirs), 2e-4)

    def _gradients(self):
        """An expert that got no token has no gradient in transformers, and a gradient of zeros in the engine."""
        return {name: p.grad.clone() if p.grad is not None else p.detach() * 0 for name, p in self.parameters.items()}

    def forward_backward(self):
        rows, weight = self._rows(), self.rng.choice([1.0, 0.5, -0.3])
        loss = reference_loss(self.model, rows)
        (weight * loss).backward()
        result = self.engine.forward_backward(as_samples(rows), weight)
        assert result.metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)

    def forward(self):
        rows = self._rows()
        expected = [reference_loss(self.model, [row]).item() for row in rows]
        assert self.engine.forward(as_samples(rows)).sample_losses == pytest.approx(expected, rel=1e-4)

    def step(self):
        self._step(clear=True)
        self.optimizer.zero_grad()

    def step_and_keep(self):
        self._step(clear=False)

    def _step(self, clear):
        update = self.engine.optim_step(LR, clear=clear)
        assert update.skipped == all(parameter.grad is None for parameter in self.parameters.values())
        if update.skipped:
            return
        unclipped = self._gradients()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        assert update.grad_norm == pytest.approx(norm.item(), rel=2e-4)
        self.optimizer.param_groups[0]["lr"] = LR
        self.optimizer.step()
        for name, parameter in self.parameters.items():
            parameter.grad = unclipped[name]

    def zero_grad(self):
        self.engine.zero_grad()
        self.optimizer.zero_grad()

    def gradient(self):
        self._assert_close(gradients_of(self.engine), self._gradients())

    def weight(self):
        self._assert_close(weights_of(self.engine), self.parameters)

    def generate(self):
        (rollout,) = self.engine.generate([PROMPT], max_new_tokens=3, temperature=0)
        logits = self.model(torch.tensor([rollout.input_ids])).logits[0, len(PROMPT) - 1 : -1]
        expected = logits.log_softmax(1).max(1).values.tolist()
        assert rollout.tensors["sampler_logprobs"][len(PROMPT) :] == pytest.approx(expected, abs=1e-3)

    def save(self):
        self.engine.save(self.scratch / "checkpoint")
        self.saved = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def load(self):
        self.engine.load(self.scratch / "checkpoint")
        weights, state = copy.deepcopy(self.saved)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)
        self.optimizer.zero_grad()

    def export(self):
        self.engine.export(self.scratch / "export")
        self._assert_close(stored(self.scratch / "export"), self.parameters)


def _call_in_a_drawn_order(folder, layout, optimizer, scratch):
    rng = random.Random(str(layout))
    with open_mesh(device="cpu", **layout) as mesh:
        trainers = BothTrainers(folder, mesh, optimizer, scratch, rng)
        for call in ["save", *rng.sample(CALLS, len(CALLS)), "gradient", "weight"]:
            getattr(trainers, call)()


@pytest.mark.parametrize(
    ("world", "family", "layout", "optimizer"),
    [
        (1, "llama", {}, "adamw"),
        (2, "llama", {"zero": 1}, momentum),
        (2, "qwen3_moe", {"ep": 2}, momentum),
        (4, "llama", {"pp": 2, "zero": 3}, "adamw"),
        (4, "qwen3_moe", {"tp": 2, "ep": 2}, "adamw"),
    ],
)
def test_calls_in_any_order_do_what_they_do_in_pytorch(zoo, tmp_path, world, family, layout, optimizer):
    on_ranks(world, _call_in_a_drawn_order, zoo(family, tie_word_embeddings=True), layout, optimizer, tmp_path)
