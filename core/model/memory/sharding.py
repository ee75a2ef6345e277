"""Puts a model under ZeRO-3, and takes it through a pipeline schedule with or without that."""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from stillhouse.core.model.memory.quantize import describe_packing, is_quantizable
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.utils.device import trim_heap
from stillhouse.core.utils.logging import log
from stillhouse.parallel.groups import Group
from stillhouse.parallel.pipeline import run_pipeline
from stillhouse.parallel.schedule import Action, Pass
from stillhouse.parallel.weight import Unit, sharding_group
from stillhouse.parallel.zero.stage3 import ShardedWeights

TRIMMED_ELEMENTS = 2**18  # a model with no weight this large leaves holes too small to be worth a system call


def shard_weights(model: Transformer, zero: int) -> None:
    """Call this before the weights have storage. Stage 1 leaves them whole."""
    mesh = model.mesh
    if zero < 3:
        return
    if sharding_group(mesh).size == 1:
        log.info("ZeRO-3 has nothing to shard, since this layout leaves the model one data-parallel rank")
        return
    for weight in model.weights:
        if model.quantized and is_quantizable(weight, model.spec):
            describe_packing(weight, model.dtype, model.spec.names.input_major)
    units = {
        index: [unit for unit in model.units if unit.weights and unit.weights[0] in chunk.weights]
        for index, chunk in model.chunks.items()
    }
    model.sharded = ShardedWeights(units, model.lowest_trained_chunk, mesh, model.dtype)
    # Activations settle in the hole that a freed bucket leaves in the heap, and the next bucket no longer fits there.
    # Over a pass, such holes would add up to the whole model.
    if mesh.device.type == "cpu" and any(weight.numel >= TRIMMED_ELEMENTS for weight in model.weights):
        model.sharded.after_free = trim_heap


def lockstep_group(model: Transformer) -> Group:
    """The ranks of dp × cp that meet in every layer, to gather weights or to exchange tokens with experts.

    They must all make the same passes, so one that runs out of samples makes empty ones.
    """
    if model.sharded is not None:
        return model.mesh.dp_cp
    return model.mesh.ep if model.spec.experts else Group()


def run_actions(
    model: Transformer,
    actions: Sequence[Action],
    run: Callable[[Pass, Tensor | None], Tensor | None],
    make_buffer: Callable[[Pass], Tensor],
    unused: Collection[Unit] = (),
) -> None:
    """`run_pipeline` for `model`. Chunks beyond the last start over, as in a burst of decode steps.

    `unused` are units that no rank will enter, and that ZeRO-3 therefore need not gather.
    """
    sharded = model.sharded
    if sharded is None:
        run_pipeline(actions, model.mesh.pp, run, make_buffer)
        return

    def run_gathered(work: Pass, received: Tensor | None) -> Tensor | None:
        with sharded.one_pass():
            return run(work, received)

    chunks = len(model.chunk_layers)
    passes = [work._replace(chunk=work.chunk % chunks) for kind, work, _ in actions if kind == "run"]
    with sharded.schedule(passes, unused):
        run_pipeline(actions, model.mesh.pp, run_gathered, make_buffer)
