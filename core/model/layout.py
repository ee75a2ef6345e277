"""Which heads, vocabulary rows and layers each rank holds. Splits may be uneven, so no weight is padded."""

from dataclasses import dataclass
from itertools import accumulate, pairwise, product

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
    width = spec.intermediate
    if experts := spec.experts:
        width = experts.per_token * experts.intermediate + experts.shared_intermediate
    return spec.vocab / (attention + (len(spec.names.mlp_in) + 1) * width)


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


def misfit(world: int, tp: int, pp: int, ep: int, virtual_stages: int, specs: dict[str, ModelSpec]) -> str | None:
    """Why the layout does not fit, if it does not."""
    if world % (tp * pp * ep):
        return f"tp × pp{' × ep' * (ep > 1)} = {tp * pp * ep} does not divide the world size of {world}"
    if ep > 1 and not any(spec.experts for spec in specs.values()):
        return "there are no experts to share out"
    for role, spec in specs.items():
        counts = {"attention heads": spec.heads, "MLP features": spec.intermediate, "rows": spec.vocab}
        counts |= {"DeltaNet key heads": spec.recurrence.key_heads} if spec.recurrence else {}
        counts |= {"expert features": spec.experts.intermediate} if spec.experts else {}
        for what, count in counts.items():
            if tp > count:
                return f"the {role} has only {count} {what} to split over tp={tp}"
        if spec.experts and spec.experts.count % ep:
            return f"ep={ep} does not divide the {role}'s {spec.experts.count} experts"
    if "model" in specs and pp > 1 and pp * virtual_stages > specs["model"].layers:
        return f"the model has only {specs['model'].layers} layers for {pp * virtual_stages} pipeline stages"
    return None


def check_layout(
    world: int, tp: int, pp: int, ep: int, virtual_stages: int, specs: dict[str, ModelSpec], section: str = "parallel"
) -> None:
    """Refuses a layout that does not fit the world or a model, and names the nearest that do."""
    reason = misfit(world, tp, pp, ep, virtual_stages, specs)
    if reason is None:
        return

    def keys(t: int, p: int, e: int) -> str:
        return f"{section}.tp={t} parallel.pp={p}" + f" {section}.ep={e}" * (ep > 1)

    degrees = [degree for degree in range(1, world + 1) if world % degree == 0]
    layouts = product(degrees, degrees, degrees if ep > 1 else [1])
    fits = [fit for fit in layouts if misfit(world, *fit, virtual_stages, specs) is None]
    fits.sort(key=lambda fit: (abs(fit[0] - tp) + abs(fit[1] - pp) + abs(fit[2] - ep), -fit[0] * fit[1]))
    nearest = "; ".join(f"{keys(t, p, e)} (dp={world // (t * p)})" for t, p, e in fits[:3])
    launch = f". Or launch with torchrun --nproc-per-node {tp * pp * ep}" if world < tp * pp * ep else ""
    raise UserError(f"{keys(tp, pp, ep)} does not fit: {reason}. The nearest that do: {nearest}{launch}")
