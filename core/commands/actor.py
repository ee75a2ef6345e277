"""`stillhouse actor`: follows a learner's versions, and keeps its store filled."""

from contextlib import nullcontext
from itertools import groupby

from stillhouse.core.build.engine import Engine
from stillhouse.core.build.mesh import meet_ranks
from stillhouse.core.build.models import join_mesh
from stillhouse.core.checkpoint.index import newest_in, open_checkpoint
from stillhouse.core.config.schema import Config
from stillhouse.core.rollout.actors.actor import ActorScheduler
from stillhouse.core.rollout.actors.folder import RolloutDir, new_actor_name
from stillhouse.core.rollout.actors.heartbeat import Heartbeat
from stillhouse.core.run.actors import actor_weights, async_timeouts, build_actor, handshake_of
from stillhouse.core.run.folder import RunFolder
from stillhouse.core.run.migration import open_saved_run
from stillhouse.core.run.stages import Stage, plan_stages, resume_from
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log, log_to_console
from stillhouse.parallel.mesh import launched_rank


def _has_reached_its_end(stages: list[Stage], folder: RunFolder) -> bool:
    """Returns whether the run's saved state is as long as this actor's config asks for."""
    try:
        checkpoint = open_checkpoint(newest_in(folder.checkpoints))
        record = open_saved_run(checkpoint, folder, stages[0].run_config, stages).record
    except UserError:  # there is none, or the learner will go back to an earlier one
        return False
    if record.stage >= len(stages):
        return False
    stages = resume_from(stages, record.stage, checkpoint.step, record.position)
    reached = record.last_step if record.ended else checkpoint.step
    return reached >= stages[-1].order.steps


def _serve(config: Config, rollout_dir: RolloutDir, heartbeat: Heartbeat) -> None:
    earlier_finish = rollout_dir.finished_at()
    heartbeat.report("reading its data and models", cpu_use_is_progress=True)
    folder = RunFolder(rollout_dir.root.parent)
    all_stages = plan_stages(config, "actor")
    if earlier_finish is not None and _has_reached_its_end(all_stages, folder):
        earlier_finish = None
    stages = {stage.name: stage for stage in all_stages if stage.inputs.kind.has_actors}
    first_inputs = next(iter(stages.values())).inputs
    # Downloads come before the mesh, so that they cannot run into a collective's timeout.
    weights = {name: actor_weights(stage.inputs) for name, stage in stages.items()}
    handshakes = {name: handshake_of(stage) for name, stage in stages.items()}
    rollout_dir.create()

    with join_mesh(first_inputs) as mesh:
        scheduler = ActorScheduler(rollout_dir, handshakes, heartbeat, max(async_timeouts(config)), earlier_finish)
        for name, versions in groupby(scheduler.versions(mesh.host), key=lambda version: version.settings["stage"]):
            heartbeat.report("loading weights", cpu_use_is_progress=True)
            with Engine.from_inputs(stages[name].inputs, mesh, weights[name]) as engine:
                build_actor(engine, stages[name], rollout_dir, heartbeat).follow(versions)


def run_actor(config: Config, name: str | None = None) -> None:
    """Works until the learner has finished. A learner names the actors that it starts."""
    log_to_console()
    timeouts = async_timeouts(config)
    if not timeouts:
        raise UserError("Actors serve a learner. Set rollout.mode=async")
    rollout_dir = RolloutDir(config.run.dir)
    heartbeat = Heartbeat(rollout_dir.actors / f"{name or new_actor_name()}.alive", min(timeouts))
    with heartbeat if launched_rank() == 0 else nullcontext(), meet_ranks(config):  # the first rank beats for all
        _serve(config, rollout_dir, heartbeat)
    log.info("This actor is done")
