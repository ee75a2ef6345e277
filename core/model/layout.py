"""Which heads, vocabulary rows and layers each rank holds. Splits may be uneven, so no weight is padded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise, product
from statistics import fmean
from typing import NamedTuple

from stillhouse.core.model.spec import AttentionSpec, DeltaNetSpec, ExpertsSpec, LayerSpec, ModelSpec, ShortConvSpec
from stillhouse.core.utils.errors import UserError
from stillhouse.parallel.groups import Group, split_evenly
from stillhouse.parallel.mesh import Mesh


@dataclass(frozen=True)
class HeadShare:
    """Lists the attention heads of one tensor- or context-parallel rank."""

    queries: range
    kv: range


def features_of(heads: range, head_dim: int, offset: int = 0) -> range:
    """Returns the features of consecutive heads, in a tensor where head 0 starts at `offset`."""
    return range(offset + heads.start * head_dim, offset + heads.stop * head_dim)


def kv_replica_groups(spec: ModelSpec, mesh: Mesh) -> dict[int, Group]:
    """Returns the ranks that hold the same KV head as this one, for each count of KV heads that is below tp.

    Every rank must call this, and so makes the groups for the layers of other pipeline stages too.
    """
    groups = {}
    for kv_heads in sorted({attention.kv_heads for attention in spec.attention_specs}):
        if kv_heads < mesh.tp.size:
            groups[kv_heads] = mesh.split_tp(split_evenly(mesh.tp.size, kv_heads))
    return groups


@cache
def split_heads(heads: int, kv_heads: int, ranks: int) -> list[HeadShare]:
    """Returns each rank's heads: whole KV heads with all their query heads, or one KV head with some of its own."""
    queries_per_kv = heads // kv_heads
    if ranks <= kv_heads:
        return [HeadShare(features_of(kv, queries_per_kv), kv) for kv in split_evenly(kv_heads, ranks)]
    shares = []
    for kv_head, replicas in enumerate(split_evenly(ranks, kv_heads)):
        first = kv_head * queries_per_kv
        for part in split_evenly(queries_per_kv, len(replicas)):
            shares.append(HeadShare(range(first + part.start, first + part.stop), kv=range(kv_head, kv_head + 1)))
    return shares


def share_heads(spec: AttentionSpec, tp: Group) -> HeadShare:
    return split_heads(spec.heads, spec.kv_heads, tp.size)[tp.index]


def share_vocab(rows: int, scored_rows: int, tp: Group) -> range:
    """Returns this rank's rows of an embedding or a head.

    The scored rows are split, and the last rank takes any others, so that a student's and a teacher's boundaries agree.
    """
    local_rows = tp.share(scored_rows)
    if tp.index == tp.size - 1:
        return range(local_rows.start, rows)
    return local_rows


def _projected_features(layer: LayerSpec, hidden: int) -> float:
    """Counts the features that a layer projects a token to or from. Each costs as much as a row of the head."""
    mixer = layer.mixer
    features: float
    if isinstance(mixer, DeltaNetSpec):
        features = 2 * mixer.key_width + 3 * mixer.value_width  # q and k; v, the gate and the output
    elif isinstance(mixer, ShortConvSpec):
        features = 4 * mixer.width  # two gates, the values and the output
    elif (latent := mixer.latent) is not None:
        # Projections up from a latent have fewer inputs than the stream is wide, and cost that much less.
        queries = mixer.heads * mixer.head_dim * (latent.query_rank or hidden) / hidden
        keys_and_values = mixer.heads * (mixer.head_dim - latent.rope_dim + latent.value_dim) * latent.kv_rank / hidden
        latents = (latent.query_rank or 0) + latent.kv_rank + latent.rope_dim
        features = latents + queries + keys_and_values + mixer.heads * latent.value_dim
    else:
        query_sized = 3 if mixer.gated else 2  # q, the output and perhaps the gate
        features = (query_sized * mixer.heads + mixer.kv_projections * mixer.kv_heads) * mixer.head_dim
    if isinstance(layer.feed_forward, ExpertsSpec):
        features += 3 * layer.feed_forward.active_width
    return features + sum((3 if mlp.gated else 2) * mlp.width for mlp in layer.mlps)


def _head_cost(spec: ModelSpec) -> float:
    """Returns the output head's arithmetic, in units of an average layer's."""
    return spec.vocab / fmean(_projected_features(layer, spec.hidden) for layer in spec.layer_specs)


def split_layers(spec: ModelSpec, chunks: int, first: int | None = None, last: int | None = None) -> list[range]:
    """Returns the layers of each pipeline chunk.

    `first` and `last` fix how many the chunks at the ends have. The others are balanced, with the head's cost counted.
    """
    counts = [0] * chunks
    if chunks > 1:
        counts[0] = first or 0
        counts[-1] = last or 0
    fixed = {chunk for chunk, count in ((0, first), (chunks - 1, last)) if count is not None}
    free = [chunk for chunk in range(chunks) if chunk not in fixed]
    left = spec.layers - sum(counts)
    if left < 0 or (left and not free) or (fixed and left < chunks - 2):
        raise UserError(
            f"parallel.first_stage_layers={first} and parallel.last_stage_layers={last} do not divide the model's "
            f"{spec.layers} layers among {chunks} stages. Leave a layer for each stage between them, or unset them"
        )
    extra_costs = [0.0] * chunks
    if left:
        extra_costs[-1] = _head_cost(spec)
    for _ in range(left):
        # On a tie the later chunk takes the layer: earlier ones hold more micro-batches' activations.
        lightest = min(reversed(free), key=lambda chunk: counts[chunk] + extra_costs[chunk])
        counts[lightest] += 1
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def _split_over_tp(spec: ModelSpec) -> Iterator[tuple[str, int]]:
    """Yields the name and size of each axis that tensor parallelism splits. Each rank needs a part of each."""
    mixers = [layer.mixer for layer in spec.layer_specs]
    experts = spec.expert_specs.values()
    yield from (("attention heads", mixer.heads) for mixer in mixers if isinstance(mixer, AttentionSpec))
    yield from (("MLP features", mlp.width) for layer in spec.layer_specs for mlp in layer.mlps)
    if len(spec.names.qkv) == 1 and any(module.endswith(spec.names.qkv) for module in spec.adapters):
        # One adapter's matrix cannot be partly sharded and partly replicated.
        yield from (("KV heads in an adapted projection", attention.kv_heads) for attention in spec.attention_specs)
    yield "rows", spec.vocab
    yield from (("DeltaNet key heads", mixer.key_heads) for mixer in mixers if isinstance(mixer, DeltaNetSpec))
    yield from (("convolved features", mixer.width) for mixer in mixers if isinstance(mixer, ShortConvSpec))
    yield from (("expert features", mixture.width) for mixture in experts)
    yield from (("shared expert features", mixture.shared_width) for mixture in experts if mixture.shared_width)


def layout_error(
    world: int, tp: int, pp: int, ep: int, virtual_stages: int, specs: dict[str, ModelSpec], cp: int = 1
) -> str | None:
    """Returns why a layout does not fit, or None if it does. `specs` are by role: `model` or `teacher`."""
    if cp > 1 and world % (tp * pp * cp):
        return f"tp × pp × cp = {tp * pp * cp} does not divide the world size of {world}"
    if world % (tp * pp * ep):
        degrees = "tp × pp × ep" if ep > 1 else "tp × pp"
        return f"{degrees} = {tp * pp * ep} does not divide the world size of {world}"
    if ep > 1 and specs and not any(spec.experts for spec in specs.values()):
        return "there are no experts to share out"
    for role, spec in specs.items():
        for what, count in _split_over_tp(spec):
            if tp > count:
                return f"the {role} has only {count} {what} to split over tp={tp}"
        if spec.experts and spec.experts.count % ep:
            return f"ep={ep} does not divide the {role}'s {spec.experts.count} experts"
    if "model" in specs and pp > 1 and pp * virtual_stages > specs["model"].layers:
        return f"the model has only {specs['model'].layers} layers for {pp * virtual_stages} pipeline stages"
    return None


class _Degrees(NamedTuple):
    tp: int
    pp: int
    ep: int
    cp: int


def _nearest_fits(world: int, wanted: _Degrees, virtual_stages: int, specs: dict[str, ModelSpec]) -> list[_Degrees]:
    """Returns the layouts that fit, the nearest to `wanted` first. Among equals, the one with the least dp leads."""

    def distance(fit: _Degrees) -> tuple[int, int]:
        steps = sum(abs(degree - wanted_degree) for degree, wanted_degree in zip(fit, wanted, strict=True))
        return steps, -fit.tp * fit.pp * fit.cp

    divisors = [degree for degree in range(1, world + 1) if world % degree == 0]
    eps = divisors if wanted.ep > 1 else [1]
    cps = divisors if wanted.cp > 1 else [1]
    fits = [
        _Degrees(tp, pp, ep, cp)
        for tp, pp, ep, cp in product(divisors, divisors, eps, cps)
        if layout_error(world, tp, pp, ep, virtual_stages, specs, cp) is None
    ]
    return sorted(fits, key=distance)


def check_layout(
    world: int,
    tp: int,
    pp: int,
    ep: int,
    virtual_stages: int,
    specs: dict[str, ModelSpec],
    section: str = "parallel",
    cp: int = 1,
) -> None:
    """Refuses a layout that does not fit the world or a model, and names the nearest that do.

    `section` is where the config has this tp and ep.
    """
    reason = layout_error(world, tp, pp, ep, virtual_stages, specs, cp)
    if reason is None:
        return

    def as_keys(degrees: _Degrees) -> str:
        keys = f"{section}.tp={degrees.tp} parallel.pp={degrees.pp}"
        if cp > 1:
            keys += f" parallel.cp={degrees.cp}"
        return f"{keys} {section}.ep={degrees.ep}" if ep > 1 else keys

    wanted = _Degrees(tp, pp, ep, cp)
    fits = _nearest_fits(world, wanted, virtual_stages, specs)[:3]
    nearest = "; ".join(f"{as_keys(fit)} (dp={world // (fit.tp * fit.pp * fit.cp)})" for fit in fits)
    message = f"{as_keys(wanted)} does not fit: {reason}. The nearest that do: {nearest}"
    smallest_world = tp * pp * math.lcm(ep, cp)
    if world < smallest_world:
        message += f". Or launch with torchrun --nproc-per-node {smallest_world}"
    raise UserError(message)
