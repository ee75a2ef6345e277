"""Counts what a Gated DeltaNet mixer asks of a GPU between its projections, for `stillhouse bench counts`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.model.attention.kv_views import Decode
from stillhouse.core.model.blocks.deltanet import DeltaNet, documents_of
from stillhouse.core.model.transformer import Transformer
from stillhouse.kernels.decode.attention_torch import DecodeRows
from stillhouse.kernels.deltanet import ops
from stillhouse.kernels.deltanet.rule_torch import RuleInputs
from stillhouse.tools.benchmarks.part_counts import count_passes, training_context
from stillhouse.tools.benchmarks.tally import Counter


def _count_training(mixer: DeltaNet, model: Transformer, tokens: int) -> Iterator[dict[str, Any]]:
    spec = mixer.spec
    context = training_context(model, tokens)
    documents = documents_of(context.pack)
    backend = model.kernels.backend
    empty = partial(torch.empty, device=model.mesh.device, dtype=model.dtype, requires_grad=True)
    qkv_widths = mixer.local_widths[:3]
    qkv = empty(tokens, sum(qkv_widths))
    weight = empty(sum(qkv_widths), spec.conv_width)
    rule_inputs = RuleInputs(
        q=empty(tokens, spec.key_heads, spec.key_dim),
        k=empty(tokens, spec.key_heads, spec.key_dim),
        v=empty(tokens, spec.value_heads, spec.value_dim),
        log_decay=empty(tokens, spec.value_heads, dtype=torch.float32),
        beta_logit=empty(tokens, spec.value_heads, dtype=torch.float32),
    )
    projected = empty(tokens, sum(mixer.local_widths))

    def convolve() -> list[Tensor]:
        return list(ops.split_and_convolve(qkv, weight, qkv_widths, documents, backend))

    def recur() -> list[Tensor]:
        return [ops.delta_rule(rule_inputs, documents, backend)]

    yield {"name": "convolution", **count_passes(convolve, [qkv, weight], tokens)}
    yield {"name": "delta rule", **count_passes(recur, list(rule_inputs), tokens)}
    yield {"name": "whole mixer", **count_passes(lambda: [mixer.mix(context, projected)], [projected], tokens)}


@torch.no_grad()
def _count_decoding(mixer: DeltaNet, model: Transformer, rows: int) -> dict[str, Any]:
    """`state_moves` is all that the mixer moves, over the size of the rows' recurrent states."""
    projected = torch.empty(rows, sum(mixer.local_widths), device=model.mesh.device, dtype=model.dtype)
    states = mixer.empty_state(projected, slots=2 * rows, pages=0)
    _, recurrent_state = states
    indices = torch.arange(rows, device=model.mesh.device)
    context = training_context(model, rows)
    decode_rows = DecodeRows(page_table=indices[:, None], slots=indices, positions=indices, longest=rows)
    context.pack.cache = Decode({mixer.layer: states}, decode_rows)
    tally = Counter().count(lambda: mixer.mix(context, projected))
    state_moves = tally.moved_bytes / recurrent_state[:rows].nbytes
    return {"kernels": tally.kernels, "state_moves": state_moves, "host_syncs": tally.syncs}


def deltanet_rows(name: str, model: Transformer, tokens: int, rows: int) -> Iterator[dict[str, Any]]:
    """Yields rows for the first DeltaNet layer, if the model on the meta device has one."""
    mixers = (layer.mixer for chunk in model.chunks.values() for layer in chunk.layers)
    mixer = next((mixer for mixer in mixers if isinstance(mixer, DeltaNet)), None)
    if mixer is None:
        return
    for row in _count_training(mixer, model, tokens):
        yield {"case": f"{name}: a DeltaNet mixer in training, between its projections", **row}
    case = f"{name}: a DeltaNet mixer in a decode step of {rows} rows, between its projections"
    yield {"case": case, "name": "whole mixer", **_count_decoding(mixer, model, rows)}
