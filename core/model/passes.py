"""Takes a step's micro-batches through the model: forward only, or forward and backward."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stillhouse.core.model.batch import MicroBatch
from stillhouse.core.model.pack import Pack
from stillhouse.core.model.transformer import Transformer
from stillhouse.parallel.buffers import GradientBuffers
from stillhouse.parallel.collectives import sum_partials, whole_sequence
from stillhouse.parallel.pipeline import run_pipeline
from stillhouse.parallel.schedule import Pass, build_schedule

# Gets a micro-batch and its targets' hidden states; fills the fp32 buffer for their gradient, if given one.
Head = Callable[[MicroBatch, Tensor, Tensor | None], None]


def _run(
    model: Transformer, batches: Sequence[MicroBatch], lowest: int, run: Callable[[Pass, Tensor | None], Tensor | None]
) -> None:
    pp = model.mesh.pp
    actions = build_schedule(pp.size, len(model.chunks), len(batches), lowest)[pp.index]
    run_pipeline(actions, pp, run, lambda work: model.stream_buffer(batches[work.micro_batch].tokens))


def _input(batch: MicroBatch, chunk: int, received: Tensor | None) -> Tensor:
    x = batch.ids if chunk == 0 else received
    assert x is not None
    return x


def _target_states(model: Transformer, batch: MicroBatch, hidden: Tensor) -> Tensor:
    return whole_sequence(hidden.detach(), model.mesh)[batch.target_rows]


@torch.no_grad()
def forward_only(
    model: Transformer,
    batches: Sequence[MicroBatch],
    use: Callable[[MicroBatch, Tensor], None],
    forward: Callable[[int, Tensor, Pack], Tensor] | None = None,
) -> None:
    """On the last stage, calls `use` with each micro-batch and its targets' hidden states."""

    def run(work: Pass, received: Tensor | None) -> Tensor | None:
        batch = batches[work.micro_batch]
        out = (forward or model.forward)(work.chunk, _input(batch, work.chunk, received), batch.pack)
        if work.chunk < model.last_chunk:
            return out
        use(batch, _target_states(model, batch, out))
        return None

    _run(model, batches, len(model.stages), run)


def _head_gradient(model: Transformer, batch: MicroBatch, hidden: Tensor, head: Head) -> Tensor | None:
    states = _target_states(model, batch, hidden)
    grad_states = torch.empty_like(states, dtype=torch.float32) if hidden.requires_grad else None
    head(batch, states, grad_states)
    if grad_states is None:
        return None
    grad = grad_states.new_zeros(batch.tokens, hidden.shape[1])
    grad[batch.target_rows] = grad_states
    return sum_partials(grad, model.mesh).to(hidden.dtype)


@torch.enable_grad()
def forward_backward(model: Transformer, buffers: GradientBuffers, batches: Sequence[MicroBatch], head: Head) -> None:
    """Leaves the step's reduced gradients in `buffers`. The head runs at the start of each backward pass."""
    lowest = model.lowest_trained_chunk
    graphs: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}

    def run(work: Pass, received: Tensor | None) -> Tensor | None:
        batch, key, is_last = batches[work.micro_batch], (work.micro_batch, work.chunk), work.chunk == model.last_chunk
        if not work.backward:
            if received is not None:
                received.requires_grad_(work.chunk > lowest)
            out = model.forward(work.chunk, _input(batch, work.chunk, received), batch.pack)
            if work.chunk >= lowest:
                graphs[key] = received, out
            return None if is_last else out.detach()
        source, out = graphs.pop(key)
        if work.micro_batch == len(batches) - 1:
            buffers.expect_last_gradients(model.chunks[work.chunk].weights)
        grad = _head_gradient(model, batch, out, head) if is_last else received
        if out.requires_grad:
            out.backward(grad)
        return None if source is None else source.grad

    buffers.begin_step()
    _run(model, batches, lowest, run)
    buffers.finish_step()
