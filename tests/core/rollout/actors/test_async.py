"""A learner and its actors, as separate processes that share only a folder."""

import itertools
import json
import os
import signal
import statistics
from pathlib import Path

import pytest
import torch

from stillhouse.core.checkpoint import publishing
from stillhouse.core.checkpoint.hf import convert
from stillhouse.core.checkpoint.index import saved_steps
from stillhouse.core.model import passes
from stillhouse.core.rollout.actors import heartbeat
from stillhouse.core.rollout.actors.folder import TrajectoryStore
from tests.support.actors import SILENT_SECONDS, act
from tests.support.clocks import HUNG_SECONDS, wait_for
from tests.support.oracle import grpo_terms, load_reference, target_logits
from tests.support.ranks import end_ranks, run_ranks
from tests.support.records import put_record, record_bytes
from tests.support.runs import PROBE, assert_same_weights, assert_step_matches, metric_rows, refusal, train_file
from tests.support.tiny import token_rows

ASYNC = {"rollout.mode": "async", "rollout.max_new_tokens": 6, "rollout.samples_per_prompt": 4, "train.batch_size": 12}
ASYNC |= {"optim.lr": 0.01, "rollout.timeout_seconds": HUNG_SECONDS}
GRPO = ASYNC | {"rollout.rewards": ["tests.support.rewards:low_ids"]}
PAIRS = GRPO | {"rollout.samples_per_prompt": 2, "train.batch_size": 4}


def with_actors(bench, spawn, settings, actors=((1, {}),), world=1):
    settings = settings | {"run.dir": bench.folder / "run", "data.train": bench.file(token_rows())}
    groups = [spawn(size, act, bench.config(settings | own)) for size, own in actors]
    run = bench.train(settings, world)
    assert all(end_ranks(group, HUNG_SECONDS) and group[0].exitcode == 0 for group in groups)
    assert not list(run.glob("rollouts/**/*.alive"))
    return run


def test_two_actors_double_the_reward_within_the_staleness_bound(bench, spawn):
    run = with_actors(bench, spawn, GRPO | {"train.steps": 24, "rollout.max_staleness": 1}, [(1, {})] * 2)
    rows = metric_rows(run)
    assert statistics.mean(r["reward"] for r in rows[-4:]) > 2 * statistics.mean(r["reward"] for r in rows[:3]) > 0
    assert [row["model_version"] for row in rows] == list(range(24)) and max(row["staleness"] for row in rows) <= 1
    assert all(row["idle_seconds"] >= 0 and row["backlog"] <= 6 + 2 * 3 for row in rows)
    assert len(list(run.glob("rollouts/versions/v*"))) <= 4 and not list(run.glob("rollouts/claimed/*"))
    assert load_reference(run / "rollouts/versions/v23").dtype == torch.float32


@pytest.mark.parametrize("top_k", [0, 16])
def test_the_divergence_halves_with_the_teacher_on_the_right_side(bench, spawn, caplog, top_k):
    settings = {"teacher.path": bench.zoo(seed=1), "teacher.top_k": top_k, "loss.divergence": "reverse_kl"}
    rows = metric_rows(with_actors(bench, spawn, ASYNC | settings | {"train.steps": 60, "rollout.publish_every": 4}))
    assert statistics.mean(row["kd_loss"] for row in rows[-20:]) < rows[0]["kd_loss"] / 2
    assert ("teacher: " in caplog.text) == (top_k == 0) and rows[-1]["model_version"] == 14


@pytest.mark.parametrize("lora", [{}, {"model.lora.rank": 3}])
def test_a_sharded_actor_and_learner_take_the_colocated_step_and_stay_in_step(bench, spawn, lora):
    settings = GRPO | lora | {"teacher.path": bench.zoo(seed=1), "teacher.top_k": 5, "loss.divergence": "reverse_kl"}
    settings |= {"loss.gold_ce_weight": 0.5, "train.steps": 3, "rollout.max_staleness": 0, "rollout.max_backlog": 1}
    actor = (4, {"parallel.cp": 2, "parallel.pp": 2} if lora else {"parallel.tp": 2, "parallel.pp": 1})
    rows = metric_rows(with_actors(bench, spawn, settings | {"parallel.pp": 2}, [actor], world=4))
    expected = metric_rows(bench.train(settings | {"rollout.mode": "colocated"}))[0]
    for key in ("loss", "kd_loss", "gold_ce_loss", "reward", "grad_norm", "tokens"):
        assert rows[0][key] == pytest.approx(expected[key], rel=1e-4)
    assert max(row["logprob_gap"] for row in rows) < 1e-4 and rows[-1]["model_version"] == 2


def test_actors_follow_the_stages(bench, spawn):
    later = {"rollout": {"rewards": ["tests.support.rewards:constant"], "samples_per_prompt": 2}}
    stages = [{"name": "a", "steps": 2}, {"name": "b", "steps": 2, "overrides": later}]
    rows = metric_rows(with_actors(bench, spawn, GRPO | {"stages": stages, "rollout.strict_versions": True}))
    assert ["reward/constant" in row for row in rows] == [False, False, True, True]
    assert all(row["staleness"] % 1 == 0 for row in rows)


def test_an_epoch_ends_when_the_actors_have_used_up_the_prompts(bench, spawn):
    rows = metric_rows(with_actors(bench, spawn, GRPO | {"rollout.max_staleness": 9}))
    assert [round(row["target_tokens"] / row["answer_length"]) for row in rows] == [12, 12, 4]


def foreign_run(bench, records, done=True, **settings):
    run = bench.folder / "run"
    for content in records:
        put_record(run / "rollouts/ready", content)
    (run / "rollouts/actors").mkdir(parents=True, exist_ok=True)
    if done:
        (run / "rollouts/actors/engine.done").touch()
    return run, PAIRS | {"run.dir": run, "train.steps": 9} | settings


def test_another_engines_stale_record_gives_the_plain_gradient_and_a_damaged_one_is_counted(bench, caplog):
    model = load_reference(bench.zoo())
    rows = [{"input_ids": [5, 6, *ids], "labels": [-100, -100, *ids]} for ids in ([7, 2], [8, 9, 10])]
    logits, labels = target_logits(model, rows)
    log_q = logits.double().log_softmax(1)[range(5), labels]
    sampler = log_q.detach() - torch.tensor([1.5, 0.7, 3.0, 0.5, 1.1]).log()
    run, settings = foreign_run(bench, [record_bytes(logprobs=sampler.numpy()), record_bytes({"temperature": 0.5})])
    damaged = put_record(run / "rollouts/ready", record_bytes({"id": "b"}))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x07")
    bench.train(settings | PROBE)
    advantages = torch.tensor([1, 1, -1, -1, -1]) * 0.5 / (0.5**0.5 + 1e-4)
    assert_step_matches(run, model, grpo_terms(log_q, sampler, advantages, log_q)[0].mean())
    assert metric_rows(run)[0]["damaged_records"] == 2 and (run / "rollouts/damaged" / damaged.name).exists()
    assert "does not match its checksum" in caplog.text and "the run ends at step 1" in caplog.text


def _publish_and_count_bytes(path):
    """With no actor, the learner publishes once and gives up."""
    written = []
    write = publishing.write_tensors
    publishing.write_tensors = lambda file, *rest: (write(file, *rest), written.append(file.stat().st_size))[0]
    convert.SHARD_BYTES = 30_000
    assert "No actor" in refusal(train_file, path)
    return sum(written)


@pytest.mark.parametrize(
    ("family", "world", "parallel", "adapts"),
    [
        ("llama", 1, {}, False),
        ("llama", 2, {"zero": 3}, False),
        ("qwen3_5_moe", 4, {"tp": 2, "ep": 2}, False),
        ("gpt2", 4, {"tp": 2, "pp": 2}, True),
    ],
)
def test_a_version_is_written_once_and_is_the_model(bench, family, world, parallel, adapts):
    source = bench.zoo.adapter(bench.zoo(family)) if adapts else bench.zoo(family)
    run, settings = foreign_run(bench, [], done=False, **{"rollout.timeout_seconds": 0.1, "model.path": source})
    written = sum(run_ranks(world, _publish_and_count_bytes, bench.config(settings | {"parallel": parallel})))
    version = run / "rollouts/versions/v0"
    assert written == sum(path.stat().st_size for path in version.glob("*.safetensors"))
    assert_same_weights(version, source)
    assert adapts != (version / "model.safetensors.index.json").exists() and (version / "tokenizer.json").exists()


def test_a_step_that_runs_out_of_memory_takes_the_same_records_again(bench, monkeypatch):
    records = [record_bytes({"id": str(number)}) for number in range(4)]
    run, settings = foreign_run(bench, records, **{"train.micro_batch_tokens": "auto"})
    errors, work = [torch.OutOfMemoryError()], passes.forward_backward

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        work(*arguments)

    monkeypatch.setattr(passes, "forward_backward", fail_once)
    bench.train(settings)
    assert [row["backlog"] for row in metric_rows(run)] == [2, 0]


def test_with_no_actor_left_the_learner_saves_and_says_so(bench):
    records = [record_bytes({"id": str(number)}) for number in range(5)]
    run, settings = foreign_run(bench, records, done=False, **{"rollout.timeout_seconds": 0.05})
    assert "saved at step 2" in bench.refused(settings)
    assert saved_steps(run / "checkpoints") == [2] and not (run / "final").exists()
    foreign_run(bench, [])
    bench.train(settings | {"rollout.max_staleness": 9})
    assert [(row["step"], row["model_version"]) for row in metric_rows(run)] == [(1, 0), (2, 1), (3, 3)]


def test_an_actor_waits_on_a_full_backlog_and_refuses_another_config(bench, caplog):
    run, settings = foreign_run(bench, [], done=False, **{"rollout.timeout_seconds": 0.05, "rollout.max_backlog": 4})
    settings["data.train"] = bench.file(token_rows())
    assert "No actor" in bench.refused(settings)
    assert "No learner" in refusal(act, bench.config(settings))
    assert len(TrajectoryStore(run / "rollouts").ready()) == 4
    assert "temperature is 0.5" in refusal(act, bench.config(settings | {"rollout.temperature": 0.5}))


def _learn_and_note_claims(path, notes, fatal_claim):
    """Dies just after the claim with this number."""
    claim, numbers = TrajectoryStore.claim, itertools.count()

    def noting(self, record, step):
        with open(notes, "a") as file:
            file.write(json.dumps([os.getpid(), step, record.name]) + "\n")
        claimed = claim(self, record, step)
        if next(numbers) == fatal_claim:
            os.kill(os.getpid(), signal.SIGKILL)
        return claimed

    TrajectoryStore.claim, heartbeat.SILENT_SECONDS = noting, SILENT_SECONDS
    train_file(path)


def test_sigkill_on_either_side_and_no_record_counts_twice(bench, spawn):
    run, notes, versions = bench.folder / "run", bench.folder / "claims.jsonl", {}
    path = bench.config(PAIRS | {"run.dir": run, "train.steps": 16, "train.save_every": 3, "rollout.max_staleness": 99})
    fatal_records = [None, 11, 5]
    actor = spawn(1, act, path, fatal_records.pop())
    # Two claims make a step. The learner dies before its first save, right after a save, and between two.
    for fatal_claim in (3, 6, 15, None):
        (learner,) = spawn(1, _learn_and_note_claims, path, notes, fatal_claim)

        def has_ended(learner=learner):
            if actor[0].exitcode == -signal.SIGKILL:
                actor[:] = spawn(1, act, path, fatal_records.pop())
            return not learner.is_alive()

        wait_for(has_ended)
        assert learner.exitcode == (0 if fatal_claim is None else -signal.SIGKILL)
        for folder in run.glob("rollouts/versions/v*"):
            weights = (folder / "model.safetensors").read_bytes()
            assert versions.setdefault(folder.name, weights) == weights, "a version's name was given to other weights"
    assert end_ranks(actor, HUNG_SECONDS) and not fatal_records

    claims = list(map(json.loads, notes.read_text().splitlines()))
    last_try = {step: process for process, step, _ in claims}  # which is the one that the final weights hold
    counted = [name for process, step, name in claims if last_try[step] == process]
    assert len(counted) == len(set(counted)) == 2 * 16
    assert len({name for _, _, name in claims}) < len(claims), "no claim of a dead learner came back"
    assert [row["step"] for row in metric_rows(run)] == list(range(1, 17))


def children(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="finds the actor through /proc")
def test_one_command_starts_its_actor_restarts_it_and_takes_it_along_when_killed(bench, spawn):
    run = bench.folder / "run"
    settings = {"run.dir": run, "train.steps": 10**5, "rollout.actors": 1, "rollout.actor_devices": ["cpu"]}
    (learner,) = spawn(1, train_file, bench.config(PAIRS | settings))
    wait_for(lambda: children(learner))
    (first,) = children(learner)
    os.kill(int(first), signal.SIGKILL)
    wait_for(lambda: (run / "metrics.jsonl").stat().st_size)
    (second,) = children(learner)
    end_ranks([learner])
    status = Path(f"/proc/{second}/stat")
    wait_for(lambda: not status.exists() or ") Z" in status.read_text())
    assert first != second


def test_a_local_actors_error_reaches_the_user_and_its_log_has_no_key(bench, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "correct-horse")
    source = "import os\ndef broken(completions):\n    print('with', os.environ['JUDGE_API_KEY'])\n    return {}[1]"
    (bench.folder / "telling.py").write_text(source)
    settings = PAIRS | {"rollout.rewards": [f"{bench.folder}/telling.py:broken"], "rollout.actors": 1}
    assert "The reward broken raised KeyError" in bench.refused(settings | {"run.dir": bench.folder / "run"})
    text = (bench.folder / "run/rollouts/actor-0.log").read_text()
    assert "with ***" in text and "correct-horse" not in text
