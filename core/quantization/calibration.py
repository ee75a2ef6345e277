"""Puts a student's projections on the four-bit grid, one after another, by what reaches them from some samples.

The student's own layout plays no part, so the result does not depend on it. Every rank loads one whole layer at a time,
and runs it on its share of the micro-batches. The ranks sum the moments of a projection's inputs, one of them rounds
it, and each takes from the result what it holds of the student.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.pretrained import load_weights
from stillhouse.core.checkpoint.tensors import ComputedPiece, StoredTensor, Tensors
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.data.sample import Selection
from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.transformer import Transformer
from stillhouse.core.optim.optimizer import MASTER, SCALE, DistributedOptimizer
from stillhouse.core.quantization.gptq import GridWeights, InputMoments, gptq
from stillhouse.core.utils.device import release_memory
from stillhouse.core.utils.errors import UserError
from stillhouse.core.utils.logging import log
from stillhouse.kernels.matmul import add_matmul
from stillhouse.parallel.collectives import all_reduce, broadcast
from stillhouse.parallel.groups import Group
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight, no_hook

MICRO_BATCH_TOKENS = 2048  # not the run's, since GPTQ can turn a last digit of a sum into another code
HESSIAN_ELEMENTS = 2**26  # experts are rounded together, as many as have about this many in their Hessians
PROGRESS_SECONDS = 30


class _InputSeen(Exception):
    """Ends a layer's pass at the projection whose input was wanted."""


class _Streams(NamedTuple):
    """A micro-batch's input to the present layer. Both wait on the host."""

    batch: MicroBatch
    original: Tensor
    rounded: Tensor  # in the model whose earlier layers are rounded


class _WholeLayers:
    """Runs the student's layers unsharded, each with its original weights or with those that are rounded so far.

    Args:
        student: Gives the architecture and the kernels.
        weights: The student's unrounded weights.
    """

    def __init__(self, student: Transformer, weights: Tensors) -> None:
        spec = replace(student.spec, stream_projections={})
        # Chunk 0 is the embedding, and chunk n is layer n - 1. The last is the head, which is never run.
        chunk_layers = [range(0), *(range(layer, layer + 1) for layer in range(spec.layers))]
        chunk_layers.append(range(spec.layers, spec.layers))
        self.model = Transformer(
            spec, Mesh(student.mesh.device), student.dtype, chunk_layers=chunk_layers, rounded=True
        )
        self.model.attention_path = student.attention_path
        self.model.faster_paths = student.faster_paths
        self._weights = weights
        self._chunk = 0
        self.rounded: dict[Weight, Tensor] = {}  # of the loaded chunk

    @contextmanager
    def loaded(self, chunk: int) -> Iterator[list[Weight]]:
        """Loads a chunk, and yields its weights in their order of use."""
        weights = self.model.chunks[chunk].weights
        load_weights(self.model, {box.name: self._weights[box.name] for weight in weights for box in weight.boxes})
        self._chunk = chunk
        yield weights
        self.rounded.clear()
        for weight in weights:
            weight.stand_in = None
            del weight.data

    def run(self, streams: _Streams, *, is_rounded: bool) -> Tensor:
        for weight, values in self.rounded.items():
            weight.stand_in = values if is_rounded else None
        x = streams.rounded if is_rounded else streams.original
        return self.model.forward(self._chunk, x.to(self.model.mesh.device), streams.batch.pack)

    def input_of(self, weight: Weight, streams: _Streams, *, is_rounded: bool) -> list[Tensor]:
        """Returns what `Weight.before_matmul` sees. The rest of the layer is not run."""
        seen: list[Tensor] = []

        def listen(*arguments: Tensor) -> None:
            seen.extend(arguments)
            raise _InputSeen

        weight.before_matmul = listen
        with suppress(_InputSeen):
            self.run(streams, is_rounded=is_rounded)
        weight.before_matmul = no_hook
        return seen


def _add_products(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left.T @ right` to a float64 sum, whose order then hardly matters. Both are `[tokens, in]`."""
    products = torch.empty_like(total, dtype=torch.float32)
    add_matmul(products, left.T, right, overwrite=True)
    total += products


def _zero_moments(matrices: int, weight: Weight) -> InputMoments:
    hessian = weight.data.new_zeros(matrices, weight.whole_inputs, weight.whole_inputs, dtype=torch.float64)
    return InputMoments(tokens=hessian.new_zeros(matrices), hessian=hessian)


def _dense_moments(layers: _WholeLayers, weight: Weight, all_streams: Sequence[_Streams]) -> Iterator[InputMoments]:
    """Yields this rank's part of the moments of a projection that every token goes through."""
    tokens, hessian, _ = _zero_moments(1, weight)
    drift = torch.zeros_like(hessian)
    for streams in all_streams:
        (original,) = layers.input_of(weight, streams, is_rounded=False)
        (x,) = layers.input_of(weight, streams, is_rounded=True)
        tokens += len(x)
        _add_products(hessian[0], x, x)
        _add_products(drift[0], original - x, x)
    yield InputMoments(tokens, hessian, drift)


def _expert_moments(
    layers: _WholeLayers, weight: Weight, all_streams: Sequence[_Streams], experts: int
) -> Iterator[InputMoments]:
    """Yields this rank's part of the moments of a few experts at a time, since all their Hessians may not fit.

    They have no `drift`: in the original model, a token may have gone to other experts.
    """
    rows_by_batch = []
    for streams in all_streams:
        rows, ends = layers.input_of(weight, streams, is_rounded=True)
        rows_by_batch.append(rows.cpu().tensor_split(ends.tolist()))
    together = max(1, HESSIAN_ELEMENTS // weight.whole_inputs**2)
    for first in range(0, experts, together):
        moments = _zero_moments(min(together, experts - first), weight)
        for index, hessian in enumerate(moments.hessian):
            for by_expert in rows_by_batch:
                x = by_expert[first + index].to(hessian.device)  # [the expert's tokens, in]
                if len(x):
                    moments.tokens[index] += len(x)
                    _add_products(hessian, x, x)
        yield moments


def _as_matrices(values: Tensor, weight: Weight, count: int) -> Tensor:
    """Returns a view of a tensor that has the shape of `weight`, as `[count, out, in]`."""
    stacked = values.view(count, -1, weight.shape[-1])
    return stacked.mT if weight.input_major else stacked


def _round_weight(weight: Weight, count: int, local_moments: Iterator[InputMoments], ranks: Group) -> GridWeights:
    """Returns the rounded weight of `count` matrices in its own shape, on every rank. The ranks take turns to round."""
    grid = GridWeights(
        rounded=torch.empty_like(weight.data),
        master=torch.empty_like(weight.data, dtype=torch.float32),
        scales=torch.empty_like(weight.data, dtype=torch.bfloat16),
    )
    spans: list[slice] = []
    own_turn = None
    for local in local_moments:
        moments = InputMoments(*(all_reduce(part, ranks) for part in local if part is not None))
        if not moments.hessian.isfinite().all():
            raise UserError(
                f"The inputs of {weight.boxes[0].name} are not finite, so it cannot be calibrated. "
                "Check the model's weights, and with fp16 try run.precision=bf16"
            )
        start = spans[-1].stop if spans else 0
        span = slice(start, start + len(moments.tokens))
        if len(spans) % ranks.size == ranks.index:
            own_turn = span, moments
        spans.append(span)
        # Each rank waits with its turn until all have one, so that they work at the same time.
        if own_turn is not None and (len(spans) % ranks.size == 0 or span.stop == count):
            own_span, own_moments = own_turn
            results = gptq(_as_matrices(weight.data, weight, count)[own_span].float(), own_moments)
            for whole, values in zip(grid, results, strict=True):
                _as_matrices(whole, weight, count)[own_span] = values
            own_turn = None
    for turn, span in enumerate(spans):
        for whole in grid:
            broadcast(whole.view(count, -1)[span], ranks, source=turn % ranks.size)
    return grid


def _as_stored(weight: Weight, grid: GridWeights) -> Tensors:
    """Returns a whole model's rounded weight as the tensors that a checkpoint would have of it."""
    tensors: Tensors = {}
    for prefix, values in (("", grid.rounded), (MASTER, grid.master), (SCALE, grid.scales)):
        for box, view in weight.views(values):
            name = prefix + box.name
            piece = ComputedPiece(view.detach, box.offset, box.size)
            earlier = tensors[name].pieces if name in tensors else ()
            tensors[name] = StoredTensor(box.global_shape, values.dtype, (*earlier, piece))
    return tensors


def _local_batches(selection: Selection, batcher: MicroBatcher) -> list[MicroBatch]:
    """Returns this rank's share of the micro-batches that one process would make. Every token counts, target or not."""
    mesh = batcher.mesh
    alone = MicroBatcher(
        Mesh(mesh.device),
        MICRO_BATCH_TOKENS,
        read_pixels=batcher.read_pixels,
        short_length=batcher.short_length,
        keeps_ends=True,
    )
    return alone.micro_batches(*selection)[mesh.world.index :: mesh.world.size]


@torch.no_grad()
def calibrate(optimizer: DistributedOptimizer, weights: Tensors, selection: Selection, batcher: MicroBatcher) -> None:
    """Rounds the projections of the optimizer's model, whose values are `weights`. All ranks must call it together."""
    student = optimizer.model
    spec = student.spec
    layers = _WholeLayers(student, weights)
    log.info(
        "Calibrating four-bit weights on %d samples, %s tokens", len(selection.indices), f"{selection.lengths.sum():,}"
    )
    began = reported = time.monotonic()

    all_streams = []
    with layers.loaded(0):
        for batch in _local_batches(selection, batcher):
            assert batch.ids is not None
            embedded = layers.model.forward(0, batch.ids, batch.pack).cpu()
            all_streams.append(_Streams(batch, embedded, embedded))

    optimizer.buffers.wait()
    for layer in range(spec.layers):
        with layers.loaded(layer + 1) as layer_weights:
            for weight in (weight for weight in layer_weights if weight.is_rounded):
                if weight.is_expert:
                    count = spec.expert_specs[layer].count
                    moments = _expert_moments(layers, weight, all_streams, count)
                else:
                    count = 1
                    moments = _dense_moments(layers, weight, all_streams)
                grid = _round_weight(weight, count, moments, student.mesh.world)
                layers.rounded[weight] = grid.rounded
                tensors = _as_stored(weight, grid)
                load_weights(student, tensors)
                optimizer.load_grid(tensors)
            for index, streams in enumerate(all_streams):
                original, rounded = (layers.run(streams, is_rounded=choice).cpu() for choice in (False, True))
                all_streams[index] = _Streams(streams.batch, original, rounded)
        if time.monotonic() - reported > PROGRESS_SECONDS:
            log.info("Calibrated %d of %d layers", layer + 1, spec.layers)
            reported = time.monotonic()
    optimizer.reset()
    release_memory(student.mesh.device)
    log.info("Calibrated in %.0f s", time.monotonic() - began)
