"""Which heads, vocabulary rows and layers each rank holds. Splits may be uneven, so no weight is padded."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from stillhouse.core.errors import UserError
from stillhouse.core.model.spec import ModelSpec
from stillhouse.parallel.mesh import Group, split_evenly


@dataclass(frozen=True)
class HeadShare:
    queries: range
    kv: range


def kv_replica_ranks(spec: ModelSpec, tp: int) -> list[range]:
    """When there are more ranks than KV heads: the ranks that share each of them."""
    return split_evenly(tp, spec.kv_heads) if tp > spec.kv_heads else []


def share_heads(spec: ModelSpec, tp: Group) -> HeadShare:
    """Query heads follow their KV head."""
    per_kv = spec.heads // spec.kv_heads
    for head, ranks in enumerate(kv_replica_ranks(spec, tp.size)):
        if tp.index in ranks:
            own = split_evenly(per_kv, len(ranks))[tp.index - ranks.start]
            return HeadShare(range(head * per_kv + own.start, head * per_kv + own.stop), range(head, head + 1))
    kv = tp.share(spec.kv_heads)
    return HeadShare(range(kv.start * per_kv, kv.stop * per_kv), kv)


def share_vocab(rows: int, scored_rows: int, tp: Group) -> range:
    """Splits the scored rows and gives any others to the last rank, so that two models' boundaries agree."""
    own = tp.share(scored_rows)
    return range(own.start, rows) if tp.index == tp.size - 1 else own


def _head_cost(spec: ModelSpec) -> float:
    """The output head's arithmetic, in layers."""
    attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
    return spec.vocab / (attention + (len(spec.names.mlp_in) + 1) * spec.intermediate)


def split_layers(spec: ModelSpec, chunks: int, first: int | None = None, last: int | None = None) -> list[range]:
    """The layers of each pipeline chunk. Chunks that are not fixed are balanced, with the head's cost counted."""
    counts = [first or 0, *[0] * (chunks - 2), last or 0] if chunks > 1 else [0]
    free = [
        i for i in range(chunks) if not (i == 0 and first is not None) and not (i == chunks - 1 and last is not None)
    ]
    left = spec.layers - sum(counts)
    fixed = first is not None or last is not None
    if left < 0 or (left and not free) or (fixed and left < chunks - 2):
        raise UserError(
            f"parallel.first_stage_layers={first} and parallel.last_stage_layers={last} do not divide the model's "
            f"{spec.layers} layers among {chunks} stages. Leave a layer for each stage between them, or unset them"
        )
    extra = [0.0] * (chunks - 1) + [_head_cost(spec)]
    for _ in range(left):
        # On a tie the later chunk takes it: earlier ones hold more micro-batches' activations.
        counts[min(free, key=lambda i: (counts[i] + extra[i], -i))] += 1
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def _misfit(world: int, tp: int, pp: int, virtual_stages: int, specs: dict[str, ModelSpec]) -> str | None:
    if world % (tp * pp):
        return f"tp × pp = {tp * pp} does not divide the world size of {world}"
    for role, spec in specs.items():
        for count, what in ((spec.heads, "attention heads"), (spec.intermediate, "MLP features"), (spec.vocab, "rows")):
            if tp > count:
                return f"the {role} has only {count} {what} to split over tp={tp}"
    if "model" in specs and pp > 1 and pp * virtual_stages > specs["model"].layers:
        return f"the model has only {specs['model'].layers} layers for {pp * virtual_stages} pipeline stages"
    return None


def check_layout(
    world: int, tp: int, pp: int, virtual_stages: int, specs: dict[str, ModelSpec], key: str = "parallel.tp"
) -> None:
    """Refuses a layout that does not fit the world or a model, and names the nearest that do."""
    reason = _misfit(world, tp, pp, virtual_stages, specs)
    if reason is None:
        return
    fits = [
        (t, p)
        for t in range(1, world + 1)
        for p in range(1, world // t + 1)
        if _misfit(world, t, p, virtual_stages, specs) is None
    ]
    fits.sort(key=lambda fit: (abs(fit[0] - tp) + abs(fit[1] - pp), -fit[0] * fit[1]))
    nearest = "; ".join(f"{key}={t} parallel.pp={p} (dp={world // (t * p)})" for t, p in fits[:3])
    launch = f". Or launch with torchrun --nproc-per-node {tp * pp}" if world < tp * pp else ""
    raise UserError(f"{key}={tp} parallel.pp={pp} does not fit: {reason}. The nearest that do: {nearest}{launch}")
