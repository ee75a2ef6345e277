"""Takes a step's micro-batches through the model: forward only, or forward and backward."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.transformer import Transformer
from stillhouse.kernels.autograd import with_gradient
from stillhouse.kernels.gather import Gather
from stillhouse.parallel.collectives import gather_sequence, reduce_partials
from stillhouse.parallel.pipeline import Action, Pass, build_schedule, run_pipeline
from stillhouse.parallel.weight import Unit
from stillhouse.parallel.zero.buffers import GradientBuffers

T = TypeVar("T")

# Gets a micro-batch's index and its targets' hidden states `[targets, hidden]`. If it is also given an fp32 buffer of
# that shape, it fills it with their gradient through this rank's rows of the vocabulary. Under context parallelism,
# the targets are only those of the batch's `target_share`.
LossBackward = Callable[[int, Tensor, Tensor | None], None]


def run_actions(
    model: Transformer,
    actions: Sequence[Action],
    run: Callable[[Pass, Tensor | None], Tensor | None],
    make_buffer: Callable[[Pass], Tensor],
    unused: Collection[Unit] = (),
) -> None:
    """Runs this stage's pipeline `actions`, and under ZeRO-3 gathers the weights for each pass.

    Chunk numbers beyond the last wrap around, as in a burst of decode steps. `unused` are units that no rank will
    enter, and that ZeRO-3 therefore need not gather.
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


def _run_schedule(
    model: Transformer,
    batches: Sequence[MicroBatch],
    lowest_trained_chunk: int,
    run_pass: Callable[[Pass, Tensor | None], Tensor | None],
) -> None:
    pp = model.mesh.pp
    actions = build_schedule(pp.size, len(model.chunks), len(batches), lowest_trained_chunk)[pp.index]

    def make_buffer(work: Pass) -> Tensor:
        boundary = work.chunk + 1 if work.backward else work.chunk  # a gradient comes from the chunk above
        return model.stream_buffer(batches[work.micro_batch].tokens, boundary)

    run_actions(model, actions, run_pass, make_buffer)


def _forward(model: Transformer, batch: MicroBatch, chunk: int, received: Tensor | None) -> Tensor:
    x = batch.ids if chunk == 0 else received
    assert x is not None
    return model.forward(chunk, x, batch.pack)


def _target_states(model: Transformer, batch: MicroBatch, hidden: Tensor) -> Tensor:
    """Returns the hidden states of this rank's targets, `[targets, hidden]`, alike on all tensor-parallel ranks."""
    return batch.target_share.to_head(gather_sequence(hidden.detach(), model.mesh)[batch.target_rows])


@torch.no_grad()
def forward_only(model: Transformer, batches: Sequence[MicroBatch], use: Callable[[int, Tensor], T]) -> list[T]:
    """Returns `use(index, hidden states of the targets)` for each micro-batch. Only the last stage gets results."""
    results: dict[int, T] = {}

    def run_pass(work: Pass, received: Tensor | None) -> Tensor | None:
        batch = batches[work.micro_batch]
        output = _forward(model, batch, work.chunk, received)
        if work.chunk < model.last_chunk:
            return output
        results[work.micro_batch] = use(work.micro_batch, _target_states(model, batch, output))
        return None

    _run_schedule(model, batches, lowest_trained_chunk=len(model.chunk_layers), run_pass=run_pass)
    return [results[index] for index in sorted(results)]


@torch.enable_grad()
def forward_backward(
    model: Transformer, buffers: GradientBuffers, batches: Sequence[MicroBatch], loss_backward: LossBackward
) -> None:
    """Adds the micro-batches' gradients to `buffers`, after their `begin_pass`, and leaves them reduced over the ranks.

    The loss runs at the start of each backward pass, so the logits never wait in memory.
    """
    lowest_trained_chunk = model.lowest_trained_chunk
    # By micro-batch and chunk: what the forward pass received from the chunk before, if any, and its output.
    graphs: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}

    def forward(work: Pass, received: Tensor | None) -> Tensor | None:
        if received is not None:
            received.requires_grad_(work.chunk > lowest_trained_chunk)
        output = _forward(model, batches[work.micro_batch], work.chunk, received)
        if work.chunk >= lowest_trained_chunk:
            graphs[work.micro_batch, work.chunk] = received, output
        return None if work.chunk == model.last_chunk else output.detach()

    def loss_gradient(index: int, hidden: Tensor) -> Tensor | None:
        batch = batches[index]
        states = _target_states(model, batch, hidden)
        if not hidden.requires_grad:  # only the head is trained
            loss_backward(index, states, None)
            return None
        grad_states = torch.empty_like(states, dtype=torch.float32)
        loss_backward(index, states, grad_states)
        assert batch.target_rows is not None
        outputs = batch.pack.outputs
        targets = Gather(batch.target_rows, source_rows=len(outputs.rows) if outputs else batch.tokens)
        grad_hidden = targets.add_up(batch.target_share.from_head(grad_states))
        # Each tensor-parallel rank has the part that comes through its own rows of the vocabulary.
        return reduce_partials(grad_hidden, model.mesh).to(hidden.dtype)

    def backward(work: Pass, received: Tensor | None) -> Tensor | None:
        chunk_input, output = graphs.pop((work.micro_batch, work.chunk))
        if work.micro_batch == len(batches) - 1:
            buffers.expect_last_gradients(model.chunks[work.chunk].weights)
        grad_output = loss_gradient(work.micro_batch, output) if work.chunk == model.last_chunk else received
        if output.requires_grad:
            assert grad_output is not None
            with_gradient(output, grad_output).backward()
        return None if chunk_input is None else chunk_input.grad

    def run_pass(work: Pass, received: Tensor | None) -> Tensor | None:
        return backward(work, received) if work.backward else forward(work, received)

    _run_schedule(model, batches, lowest_trained_chunk, run_pass)
    buffers.finish_pass()
