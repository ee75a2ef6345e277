"""Terms, rewards and callbacks that a script passes as Python objects."""

from functools import partial

import pytest
import torch
import yaml

from stillhouse.core.api import evaluate_run, load_config, train
from stillhouse.core.utils import user_code
from stillhouse.core.utils.user_code import import_function, short_name
from tests.support import terms
from tests.support.engines import on_ranks
from tests.support.runs import assert_same_weights, metric_rows, refusal
from tests.support.tiny import token_rows


def scaled(logprobs, factor):
    return -factor * logprobs


class Doubled(torch.nn.Module):
    def forward(self, logprobs):
        return -2 * logprobs


class StepCounter:
    def __init__(self):
        self.steps = []

    def __call__(self, event, step):
        self.steps += [step] * (event == "step")


def test_each_callable_gets_a_name_that_leads_back_to_it():
    given = [terms.focal, *(lambda logprobs, n=n: n * logprobs for n in (1, 2)), partial(scaled, factor=1), Doubled()]
    names = load_config("quickstart", {"loss": {"terms": tuple(given)}}).loss.terms
    assert list(map(short_name, names)) == ["focal", "lambda", "lambda_2", "scaled", "Doubled"]
    assert names[0] == "tests.support.terms:focal"  # which another process can import
    assert [import_function(name, "loss.terms") for name in names] == given


def test_the_configs_of_a_sweep_each_keep_their_own():
    sweep = [load_config("quickstart", {"loss.terms": [partial(scaled, factor=factor)]}) for factor in (1, 2)]
    assert [import_function(config.loss.terms[0], "").keywords["factor"] for config in sweep] == [1, 2]


def _train_and_resume(path):
    counter = StepCounter()
    for steps in (1, 2):  # each time with new objects, as a second process would have
        mine = [lambda logprobs: -logprobs, {"name": partial(scaled, factor=4), "weight": 0.5}, Doubled()]
        config = load_config(path, {"loss.terms": mine, "loss.ce_weight": 0, "train.steps": steps})
        config.train.callbacks.append(counter)
        train(config)
    return counter.steps, evaluate_run(config.run.dir)


@pytest.mark.parametrize("world", [1, 2])
def test_a_run_resumes_and_is_evaluated_with_them(bench, monkeypatch, world):
    settings = {"optim.name": "sgd", "optim.lr": 0.01, "optim.schedule": "constant", "optim.max_grad_norm": 0}
    settings |= {"data.val": bench.file(token_rows(2))}
    run = bench.folder / "run"
    results = on_ranks(world, _train_and_resume, bench.config(settings | {"run.dir": run}))
    assert [steps for steps, _ in results] == [[1, 2], []][:world]
    assert_same_weights(run / "final", bench.train(settings | {"loss.ce_weight": 5, "train.steps": 2}) / "final", 1e-6)
    assert all(metrics["val_Doubled_loss"] == pytest.approx(2 * metrics["val_ce_loss"]) for _, metrics in results)
    assert yaml.safe_load((run / "config.yaml").read_text())["loss"]["terms"][0].endswith(">:lambda")

    monkeypatch.setattr(user_code, "_objects", {})  # as in another process
    assert "only the process that passed it has it" in refusal(evaluate_run, run)
    assert "val_Doubled_loss" in evaluate_run(run, {"loss.terms": [Doubled()]})
    other_terms = load_config(run / "config.yaml", {"loss.terms": [Doubled()], "train.callbacks": []})
    assert "loss.terms was" in refusal(train, other_terms)


def test_a_reward_may_be_one_unless_actors_would_have_to_call_it(bench):
    path = bench.config({"rollout": {"mode": "colocated", "max_new_tokens": 2, "samples_per_prompt": 2}}
        | {"train.batch_size": 2, "train.steps": 1})  # fmt: skip
    settings = {"rollout.rewards": [lambda completions: [0.25] * len(completions)]}
    config = load_config(path, settings)
    train(config)
    assert metric_rows(config.run.dir)[0]["reward"] == 0.25
    assert "the actors are other processes" in refusal(load_config, path, settings | {"rollout.mode": "async"})


def test_a_key_that_takes_no_function_says_so():
    assert "data.filter cannot be a function" in refusal(load_config, "quickstart", {"data.filter": lambda row: True})
