"""An actor: samples with the newest published version, scores the samples, and puts them in the store."""

import time
import uuid
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from stillhouse.core.checkpoint.adapters import stored_weights
from stillhouse.core.checkpoint.folders import find_folder
from stillhouse.core.checkpoint.pretrained import load_weights
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.config.schema import Config
from stillhouse.core.device import release_memory
from stillhouse.core.errors import StalledError, UserError, on_main_rank
from stillhouse.core.files import writing
from stillhouse.core.inference.decoder import Decoder
from stillhouse.core.logs import log, log_to_console
from stillhouse.core.rollout.groups import PromptGroup, Rollouts
from stillhouse.core.rollout.presence import Heartbeat, Watch
from stillhouse.core.rollout.records import encode_record
from stillhouse.core.rollout.registry import Version
from stillhouse.core.rollout.store import version_of
from stillhouse.core.rollout.versions import VersionPolicy
from stillhouse.core.setup.sizing import choose_sizes, sampling_demand, show_sizes
from stillhouse.core.training.exchange import POLL_SECONDS, Exchange, settings_of, terms_of
from stillhouse.core.training.job import build_model, join_mesh, load_scorer
from stillhouse.core.training.on_policy import roll_out
from stillhouse.core.training.stages import Stage, plan_stages
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.mesh import Mesh, launched_rank


class _Worker:
    """One stage's models."""

    def __init__(self, stage: Stage, mesh: Mesh, exchange: Exchange, teacher: Tensors | None) -> None:
        self.stage, self.exchange, self.model = stage, exchange, build_model(stage.inputs, mesh)
        demand = sampling_demand(stage.inputs, mesh, rolls_out=True)
        sizes = choose_sizes(stage.inputs, mesh, model=self.model, demand=demand)
        show_sizes(sizes, stage.inputs)
        assert sizes.decoder is not None
        self.decoder = Decoder(self.model, sizes.decoder)
        self.scorer = None if teacher is None else load_scorer(stage.inputs, mesh, teacher, sizes)
        self.loaded: int | None = None

    def load(self, number: int) -> bool:
        """False if the learner removed that version before it had been read."""
        if number == self.loaded:
            return True
        folder, student, whole = self.exchange.registry.folder(number), self.stage.inputs.student, True
        try:
            weights = stored_weights(find_folder(str(folder), None, "the published version"))
            needs_base = student.spec.adapters and self.loaded is None
            load_weights(self.model, student.weights() | weights if needs_base else weights)
        except (UserError, OSError):
            if folder.exists():
                raise
            whole = False
        whole = all(gather_objects(whole, self.model.mesh.host))
        self.loaded = number if whole else None
        return whole

    def _add_teacher_scores(self, groups: list[PromptGroup]) -> None:
        assert self.scorer is not None
        rollouts, mesh, size = Rollouts(groups), self.scorer.model.mesh, len(groups[0].completions)
        results = self.scorer.run(rollouts, rollouts.sampled).items()
        own = {
            (name, i): rows.cpu().numpy() for name, found in results for i, rows in found.items() if not mesh.tp.index
        }
        scores = {key: rows for share in gather_objects(own, mesh.host) for key, rows in share.items()}
        for index, group in enumerate(groups):
            members = range(index * size, (index + 1) * size)
            group.teacher = {
                name: np.concatenate([scores[name, i] for i in members]) for name in self.scorer.sparse_names
            }

    def work(self, version: Version) -> bool:
        """Makes a round of records. False if the prompts are used up."""
        mesh, rollout, limit = self.model.mesh, self.stage.inputs.config.rollout, version.settings["prompts"]
        count = max(mesh.dp.size, -(-version.policy["step_size"] // max(rollout.expected_actors, rollout.actors)))
        positions = on_main_rank(mesh.host, lambda: self.exchange.registry.take_prompts(version, count))
        if not (positions := range(positions.start, min(positions.stop, limit or positions.stop))):
            return False
        groups = roll_out(self.decoder, self.stage, positions, version.step + 1)
        if self.scorer is not None:
            self._add_teacher_scores(groups)

        def put() -> None:
            for position, group in zip(positions, groups, strict=True):
                record = encode_record(
                    replace(group, version=version.model_version), terms_of(self.stage), str(position)
                )
                self.exchange.store.put(version.model_version, record)

        on_main_rank(mesh.host, put)
        log.info("version %d: prompts %d to %d", version.model_version, positions[0], positions[-1])
        return True


def _stage_of(version: Version, stages: list[Stage]) -> Stage:
    stage = next((stage for stage in stages if stage.name == version.settings["stage"]), stages[0])
    for key, value in settings_of(stage).items():
        if version.settings.get(key) != value:
            raise UserError(
                f"This actor's {key} is {value!r}, and the learner's is {version.settings.get(key)!r}. "
                "Give both the same config"
            )
    return stage


def _look(exchange: Exchange, stages: list[Stage], learner: Watch, heartbeat: Heartbeat) -> Version | str:
    """The version to sample with, or else `wait` or `finished`."""
    if exchange.finished.exists():
        return "finished"
    learner.alive()
    if (version := exchange.registry.latest()) is not None:
        _stage_of(version, stages)
        policy = VersionPolicy(**version.policy)
        oldest = policy.oldest_usable(version.model_version, version.since)
        versions = (version_of(path.name) for path in exchange.store.ready())
        if not policy.is_full([number for number in versions if number is not None and number >= oldest]):
            heartbeat.say(version=version.model_version)
            return version
    if learner.silence() > (timeout := stages[0].inputs.config.rollout.timeout_seconds):
        raise StalledError(
            f"No learner has given a sign of life in {exchange.root} for rollout.timeout_seconds={timeout:g}. "
            "Start `stillhouse train` with this config, and this command again"
        )
    return "wait"


def run_actor(config: Config) -> None:
    """Works until the learner has finished or the prompts are used up, and then marks itself done."""
    log_to_console()
    stages = [stage for stage in plan_stages(config, "actor") if stage.inputs.config.rollout.mode == "async"]
    if not stages:
        raise UserError("Actors serve a learner. Set rollout.mode=async")
    teachers = {stage.name: stage.inputs.teacher_weights() for stage in stages}
    exchange, worker = Exchange.of(config), None
    with writing(exchange.root):
        exchange.create()
    heartbeat, learner = Heartbeat(exchange.actors / f"{uuid.uuid4().hex[:12]}.alive"), Watch(exchange.root)
    with heartbeat if launched_rank() == 0 else nullcontext(), join_mesh(stages[0].inputs) as mesh:
        while (version := on_main_rank(mesh.host, lambda: _look(exchange, stages, learner, heartbeat))) != "finished":
            if isinstance(version, str):
                time.sleep(POLL_SECONDS)
                continue
            if worker is None or worker.stage.name != version.settings["stage"]:
                worker, stage = None, _stage_of(version, stages)
                release_memory(mesh.device)
                worker = _Worker(stage, mesh, exchange, teachers[stage.name])
            loaded = worker.load(version.model_version)
            if mesh.is_main:
                heartbeat.say(version=None)
            if loaded and not worker.work(version):
                break
        if worker is not None:
            worker.decoder.release()
        if mesh.is_main:
            with writing(exchange.actors):
                heartbeat.path.with_suffix(".done").touch()
    log.info("This actor is done")
