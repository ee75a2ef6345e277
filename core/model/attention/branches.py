"""Runs a token mixer on a pack that is a tree. See `core/model/tree.py`.

A shared token is in many branches, so the gathered tokens grow with the samples and not with the pack. They are
gathered a group at a time, and again in backward. So a layer keeps no more than it would for separate samples.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stillhouse.core.model.attention.paths import attend_with_dropout, saves_only_its_inputs
from stillhouse.core.model.batch import ForwardContext
from stillhouse.core.model.memory.recompute import BRANCHES
from stillhouse.core.model.tree import BranchGroup
from stillhouse.kernels.attention.inputs import ScoreSettings

# Takes some branches, which of the pack's chains they end on, and the mixer's inputs, each `[their tokens, ...]`.
Recurrence = Callable[..., Tensor]


def _gathered(group: BranchGroup, context: ForwardContext, *by_token: Tensor) -> tuple[Tensor, ...]:
    gather = group.gather
    if gather is None:
        return by_token
    return context.saved_tensors.run(BRANCHES, lambda *sources: tuple(map(gather, sources)), *by_token)


def _joined(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def attend_over_branches(
    context: ForwardContext, q: Tensor, k: Tensor, v: Tensor, scores: ScoreSettings, site: str
) -> Tensor:
    """Attends from each token to its branch. All are `[tokens, heads, features]`, and k and v begin with any past.

    In the last layer, a token whose result nothing reads may get zeros.
    """
    pack = context.pack
    outputs = context.outputs
    attend = partial(attend_with_dropout, context.attend, mode=pack.mode, scores=scores)
    if not pack.has_prefixes and outputs is None:
        return attend(q, k, v, pack, site=site)

    def attend_in_group(group: BranchGroup, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = _gathered(group, context, k, v)
        return attend(q, k, v, group.documents, site=f"{site} {group.chains.start}")

    assert pack.tree is not None
    reach = None if scores.window is None else scores.window - 1
    groups = pack.tree.branch_groups(reach, outputs.query_counts if outputs else None)
    queries = q.index_select(0, outputs.query_rows) if outputs else q
    by_group = queries.split([len(group.query_rows) for group in groups]) if len(groups) > 1 else [queries]

    results = []
    for group, group_queries in zip(groups, by_group, strict=True):
        run = partial(attend_in_group, group)
        if group.gather is not None and not saves_only_its_inputs(context.attend, k, v):
            run = partial(context.saved_tensors.run, BRANCHES, run)
        results.append(run(group_queries, k, v))
    out = _joined(results)
    return out.new_zeros(len(q), *out.shape[1:]).index_copy_(0, outputs.query_rows, out) if outputs else out


def recur_over_branches(
    context: ForwardContext, recurrence: Recurrence, reach: int | None, *by_token: Tensor
) -> Tensor:
    """Runs `recurrence(documents, chains, *by_token)` on each branch, and returns each token's result.

    `reach` is how many earlier tokens a result depends on, or None for all. No state is forked, so the recurrence
    itself runs on a shared token once for each branch.
    """
    pack = context.pack
    if not pack.has_prefixes:
        return recurrence(pack, slice(None), *by_token)

    def recur_in_group(group: BranchGroup, *by_token: Tensor) -> Tensor:
        out = recurrence(group.documents, group.chains, *_gathered(group, context, *by_token))
        return out.index_select(0, group.query_rows)

    assert pack.tree is not None
    first, *later = pack.tree.branch_groups(reach)
    # A group is as large as a micro-batch of separate samples, so only one may keep its states for backward. It runs
    # last, so that backward has freed them before it makes another group's again.
    results = [context.saved_tensors.run(BRANCHES, partial(recur_in_group, group), *by_token) for group in later]
    return _joined([recur_in_group(first, *by_token), *results])
