"""Every wait ends, and none ends while the other side is at work."""

import functools
import os
import re
import signal
import time

import pytest

from stillhouse.core.api import load_config
from stillhouse.core.commands import actor
from stillhouse.core.commands import train as run_module
from stillhouse.core.rollout.actors import heartbeat, local_actors
from stillhouse.core.rollout.actors.folder import RolloutDir
from stillhouse.core.rollout.actors.heartbeat import Heartbeat, HeartbeatWatcher
from stillhouse.core.run import training
from tests.support import rewards
from tests.support.actors import ASYNC, BEAT_SECONDS, act, first_rows, learn, numbered_rows, trained_rows
from tests.support.clocks import HUNG_SECONDS, WatcherClock, stepping_time, wait_for
from tests.support.ranks import end_ranks
from tests.support.runs import metric_rows, refusal

IMPATIENT = {"rollout.timeout_seconds": 1.5}
SLOW_SECONDS = 12  # longer than that, and than a heartbeat may be silent


def settings_for(bench, **more):
    rows = bench.file(numbered_rows(7))
    return ASYNC | {"run.dir": bench.folder / "run", "data.train": rows, "train.steps": 2} | more


@pytest.fixture
def suspended_actors(monkeypatch):
    """Each local actor gets SIGSTOP as it starts."""
    processes = []
    start = local_actors.LocalActors._start

    def start_and_suspend(self, index):
        started = start(self, index)
        started.process.send_signal(signal.SIGSTOP)
        processes.append(started.process)
        return started

    monkeypatch.setattr(local_actors.LocalActors, "_start", start_and_suspend)
    yield processes
    for process in processes:
        process.kill()


def test_the_timeout_holds_for_a_suspended_local_actor(bench, suspended_actors):
    message = bench.refused(settings_for(bench, **{"rollout.actors": 1, "rollout.timeout_seconds": 0.05}))
    assert "No actor has given a sign of life" in message and "SIGSTOP" in message
    assert [process.returncode for process in suspended_actors] == [-signal.SIGKILL]


def test_sigterm_ends_a_learner_whose_local_actor_is_suspended(bench, suspended_actors, monkeypatch, caplog):
    monkeypatch.setattr(local_actors.LocalActors, "restart_killed", lambda self: os.kill(os.getpid(), signal.SIGTERM))
    bench.train(settings_for(bench, **{"rollout.actors": 1}))
    assert "The same command resumes" in caplog.text
    assert [process.returncode for process in suspended_actors] == [-signal.SIGKILL]


@pytest.fixture
def clock(tmp_path):
    return WatcherClock(tmp_path)


def slowly(work, clock, seconds, heartbeats):
    """`work`, whose first call takes so long on the watcher's clock."""
    durations = [seconds]

    @functools.wraps(work)
    def slow(*arguments, **options):
        if durations:
            clock.let_pass(durations.pop(), heartbeats)
        return work(*arguments, **options)

    return slow


def _act_slowly(path, clock, starting_seconds, reward_seconds):
    heartbeats = RolloutDir(load_config(path).run.dir).actors
    actor.plan_stages = slowly(actor.plan_stages, clock, starting_seconds, heartbeats)  # as a download would
    rewards.low_ids = slowly(rewards.low_ids, clock, reward_seconds, heartbeats)
    act(path)


def _watching(clock, function, *arguments):
    heartbeat.time = clock
    function(*arguments)


def test_an_actor_that_beats_while_its_reward_hangs_is_named(bench, spawn, clock, monkeypatch):
    spawn(1, _act_slowly, bench.config(settings_for(bench)), clock, 0, 10**4)
    monkeypatch.setattr(heartbeat, "time", clock)
    message = bench.refused(settings_for(bench, **IMPATIENT))
    assert re.search("none has made progress for 30 seconds.* is computing rewards", message)


def test_a_learner_waits_for_an_actor_that_is_slow_to_start_and_slow_to_reward(bench, spawn, clock, monkeypatch):
    settings = settings_for(bench, **{"train.steps": 1})
    RolloutDir(bench.folder / "run").create()
    spawn(1, _act_slowly, bench.config(settings), clock, SLOW_SECONDS, SLOW_SECONDS)
    monkeypatch.setattr(heartbeat, "time", clock)
    assert len(metric_rows(bench.train(settings | IMPATIENT))) == 1 and clock.monotonic() == 2 * SLOW_SECONDS


def test_an_actor_waits_through_a_slow_start_and_a_stage_without_rollouts(bench, spawn, clock, monkeypatch):
    plain = {"name": "warm", "steps": 1, "overrides": {"rollout": {"mode": "none", "rewards": []}}}
    settings = settings_for(bench, **{"train.steps": None, "stages": [plain, {"name": "rl", "steps": 1}]})
    heartbeats = RolloutDir(bench.folder / "run").root
    processes = spawn(1, _watching, clock, act, bench.config(settings | IMPATIENT))
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", BEAT_SECONDS)
    monkeypatch.setattr(run_module, "plan_stages", slowly(run_module.plan_stages, clock, SLOW_SECONDS, heartbeats))
    monkeypatch.setattr(training, "DatasetSource", slowly(training.DatasetSource, clock, SLOW_SECONDS, heartbeats))
    bench.train(settings)
    assert end_ranks(processes, HUNG_SECONDS) and processes[0].exitcode == 0 and clock.monotonic() == 2 * SLOW_SECONDS


def test_an_actor_gives_up_on_a_learner_that_beats_but_does_no_work(bench, monkeypatch):
    rollout_dir = RolloutDir(bench.folder / "run")
    monkeypatch.setattr("stillhouse.core.rollout.actors.actor.stuck_seconds", lambda timeout: 0.05)
    with Heartbeat(rollout_dir.root / "run.alive", timeout_seconds=0.1):
        assert "has done no work" in refusal(actor.run_actor, load_config(bench.config(settings_for(bench))))


def _learn_and_keep_heartbeats(path):
    """An actor whose heartbeat is removed looks dead until its next beat."""
    RolloutDir.forget_heartbeats = lambda self: None
    learn(path, silent_seconds=heartbeat.SILENT_SECONDS)


def test_the_prompts_of_a_stuck_actor_go_to_an_idle_one(bench, spawn, clock):
    run = bench.folder / "run"
    path = bench.config(settings_for(bench, **IMPATIENT))
    queue = run / "rollouts/prompts/since-v0/taken"
    queue.mkdir(parents=True)
    (queue / "1").touch()
    RolloutDir(run).create()
    with Heartbeat(run / "rollouts/actors/stuck.alive", timeout_seconds=0.01) as stuck:
        stuck.report("sampling")
        stuck.beat(prompts=[1])
        spawn(1, act, bench.config(settings_for(bench)))
        learner = spawn(1, _watching, clock, _learn_and_keep_heartbeats, path)
        clock.await_a_look()
        clock.tick()  # more than the timeout, and less than the silence of a dead actor
        assert end_ranks(learner, HUNG_SECONDS) and learner[0].exitcode == 0
    assert trained_rows(run) == first_rows(4, epoch=7)
    assert "The actor stuck has been sampling" in (run / "train.log").read_text()


def test_computing_is_progress_only_where_it_is_said_to_be(tmp_path):
    watcher = HeartbeatWatcher(tmp_path)

    def progress_after_computing():
        goal = time.process_time() + 0.1
        while time.process_time() < goal:
            pass
        beating.beat()
        return watcher.poll()["a"].facts["progress"]

    with Heartbeat(tmp_path / "a.alive", timeout_seconds=0.04) as beating:
        beating.report("computing rewards")
        assert progress_after_computing() == 1
        beating.report("loading weights", cpu_use_is_progress=True)
        wait_for(lambda: progress_after_computing() > 2)


def test_time_in_which_the_watcher_did_not_look_is_not_silence(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "time", stepping_time(3600))
    watcher = HeartbeatWatcher(tmp_path)
    watcher.poll()
    assert watcher.is_silent_for(1) and not watcher.is_silent_for(60)
