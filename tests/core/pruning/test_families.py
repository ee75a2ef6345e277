"""Pruning every registered family, against hooks and masks on the transformers model."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import CONFIG_MAPPING

from stillhouse.core.checkpoint.hf.convert import export_model
from stillhouse.core.checkpoint.hf.models import open_model
from stillhouse.core.data.packing import MicroBatcher
from stillhouse.core.data.sample import Sample, SampleList
from stillhouse.core.pruning.configs import ConfigCutter
from stillhouse.core.pruning.importance import measure_importance
from stillhouse.core.pruning.search import nearest_sizes, shape_for
from stillhouse.core.pruning.weights import WeightCutter
from stillhouse.parallel.mesh import ALONE, Mesh
from tests.support.families import cases
from tests.support.models import DOCUMENTS as SEPARATE
from tests.support.models import build_model
from tests.support.oracle import load_reference

SHIPPED = [name for name, case in cases().items() if case.shipped and (case.model_type or name) in CONFIG_MAPPING]
DOCUMENTS = [*SEPARATE, torch.cat([SEPARATE[0][:7], SEPARATE[2][:4]]), SEPARATE[0][:5]]  # the last two share a prefix
EXPERTS = ("mlp.experts", "experts", "feed_forward.experts", "block_sparse_moe.experts")


def importance_of(folder):
    samples = SampleList([Sample(document.numpy(), np.full(len(document), -100)) for document in DOCUMENTS])
    (batch,) = MicroBatcher(Mesh(), 99, keeps_ends=True).micro_batches(samples, range(len(DOCUMENTS)))
    assert batch.pack.has_prefixes
    return measure_importance(build_model(folder, is_trainable=lambda name: False), [[batch]])


@torch.no_grad()
def logits_of(reference):
    return torch.cat([reference(document[None], use_cache=False).logits[0] for document in DOCUMENTS])


def layers_of(reference):
    return reference.transformer.h if hasattr(reference, "transformer") else reference.get_decoder().layers


def children(layer, *names):
    return [module for name, module in layer.named_modules() if name in names]


def attention_out(layer):
    return children(layer, "self_attn.o_proj", "self_attn.out_proj", "attn.c_proj")


def mlp_downs(layer):
    ends = ("mlp.c_proj", "down_proj", "feed_forward.w2", "shared_mlp.output_linear", "conv.out_proj")
    return {name: module for name, module in layer.named_modules() if name.endswith(ends)}


def s(activations):
    """From `[1, tokens, features]` for each sample."""
    return torch.stack([x.flatten(0, -2).double().abs().mean(0) for x in activations]).norm(dim=0)


def hooked_inputs(reference):
    """The inputs of every module of every layer, for each document; under "output", each layer's result."""
    seen = defaultdict(list)
    handles = []
    for layer in layers_of(reference):
        for module in layer.modules():

            def keep(module, args, kwargs):
                seen[module].append(args or (kwargs.get("hidden_states"),))

            handles.append(module.register_forward_pre_hook(keep, with_kwargs=True))
        handles.append(layer.register_forward_hook(lambda layer, _, out: seen[layer, "output"].append(out.clone())))
    logits_of(reference)
    for handle in handles:
        handle.remove()
    return seen


@torch.no_grad()
def expert_norms(experts, calls, count):
    """Each chosen expert alone, at a weight of one."""
    tokens = torch.cat([call[0].flatten(0, -2) for call in calls])
    chosen = torch.cat([call[1] for call in calls])
    norms = [experts(tokens, column[:, None], torch.ones(len(tokens), 1)).norm(dim=1) for column in chosen.T]
    totals = torch.zeros(count).index_add_(0, chosen.T.flatten(), torch.cat(norms))
    return totals.double() / chosen.flatten().bincount(minlength=count).clamp(min=1)


def assert_ranks_as_hooks_do(importance, reference, spec):
    seen = hooked_inputs(reference)

    def close(ours, theirs):
        torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=1e-6)

    def first_inputs(module):
        return [call[0] for call in seen[module]]

    hidden = 0
    for index, layer in enumerate(layers_of(reference)):
        cosines = F.cosine_similarity(torch.cat(first_inputs(layer), 1), torch.cat(seen[layer, "output"], 1), dim=2)
        close(importance.layers[index], 1 - cosines.double().mean())
        blocks = children(layer, "self_attn", "linear_attn", "attn", "conv", "mlp", "feed_forward", "shared_mlp")
        hidden = hidden + sum(s(first_inputs(block)) for block in blocks)
        for out in attention_out(layer):
            close(importance.heads[index], s(first_inputs(out)).view(len(importance.heads[index]), -1).norm(dim=1))
        for name, down in mlp_downs(layer).items():
            close(importance.neurons[spec.names.in_layer(index, name)], s(first_inputs(down)))
        for experts in children(layer, *EXPERTS):
            close(importance.experts[index], expert_norms(experts, seen[experts], spec.experts.count))
    close(importance.hidden, hidden)


def best(scores, count, groups=1):
    """A mask."""
    by_group = scores.view(groups, -1)
    return torch.zeros_like(by_group).scatter(1, by_group.topk(count // groups).indices, 1.0).flatten().float()


def mask_input(module, mask):
    module.register_forward_pre_hook(lambda _, args: args[0] * mask.repeat_interleave(args[0].shape[-1] // len(mask)))


def normalize_over(norm, mask):
    """For a norm across all heads, whose mean is then over fewer."""
    norm.forward = lambda x: (
        norm.weight * x * (x[..., mask > 0].square().mean(-1, True) + norm.variance_epsilon).rsqrt()
    )


@torch.no_grad()
def silence_what_was_cut(reference, importance, spec, shape, pruned):
    """Layers, heads and neurons."""
    kept = dict(zip(shape.kept_layers, layers_of(pruned), strict=True))
    for index, layer in enumerate(layers_of(reference)):
        if index not in kept:
            layer.register_forward_hook(lambda _, args, out: args[0])
            continue
        old = spec.layer_specs[index].mixer
        new = shape.spec.layer_specs[shape.kept_layers.index(index)].mixer
        for out in attention_out(layer):
            heads = best(importance.heads[index], new.heads, 1 if old.kv_heads == old.heads else old.kv_heads)
            mask_input(out, heads)
            if old.qk_norm_is_wide:
                normalize_over(layer.self_attn.q_norm, heads.repeat_interleave(old.head_dim))
        for name, down in mlp_downs(layer).items():
            width = mlp_downs(kept[index])[name].weight.numel() // shape.spec.hidden
            mask_input(down, best(importance.neurons[spec.names.in_layer(index, name)], width))
        for experts in children(layer, *EXPERTS):
            width = next(iter(shape.spec.expert_specs.values())).width
            for down, scores in zip(experts.down_proj, importance.expert_neurons[index], strict=True):
                by_neuron = down if down.shape[1] == spec.hidden else down.T
                by_neuron *= best(scores, width)[:, None]


def assert_is_slice(pruned, reference, importance, spec, shape):
    """Of the hidden channels and the experts, which no mask can stand in for."""
    before = reference.state_dict()
    for name, values in pruned.state_dict().items():
        expected = before[name]
        for axis, size in enumerate(values.shape):
            if size == expected.shape[axis]:
                continue
            if ".conv." in name and (
                axis == 1 if name.endswith("out_proj.weight") else axis == 0 and "out_proj" not in name
            ):
                scores = importance.neurons[name.partition(".conv.")[0] + ".conv.out_proj"]
                mask = best(scores, shape.spec.hidden).repeat(size // shape.spec.hidden)
            elif expected.shape[axis] == spec.hidden:
                mask = best(importance.hidden, size)
            else:
                layer = int(name.split("layers.")[1].split(".")[0])
                mask = best(importance.experts[layer], size, spec.expert_specs[layer].router.groups)
            expected = expected.index_select(axis, mask.nonzero()[:, 0])
        assert torch.equal(values, expected), name


def written(original, importance, shape, target):
    export_model(WeightCutter(original, importance, shape).pruned(), target, ALONE, "", {})
    return load_reference(target)


@pytest.mark.parametrize("family", SHIPPED)
def test_ranks_and_cuts_as_hooks_and_masks_on_transformers_do(zoo, tmp_path, family):
    original = open_model(str(zoo(family)), None, "MODEL")
    spec = original.spec
    reference = load_reference(zoo(family))
    importance = importance_of(zoo(family))
    assert_ranks_as_hooks_do(importance, reference, spec)

    cutter = ConfigCutter(original)
    smaller = {dimension: size * 3 // 4 for dimension, size in cutter.sizes.items()}

    def shape_with(*dimensions):
        sizes = {}
        for dimension in set(dimensions) & set(smaller):  # a size that needs another cut as well is left out
            nearest = nearest_sizes(cutter, {dimension: smaller[dimension]})
            sizes |= nearest if len(nearest) == 1 else {}
        return shape_for(cutter, sizes, importance.least_useful_layers)

    shape = shape_with("hidden", "experts")
    assert_is_slice(written(original, importance, shape, tmp_path / "narrow"), reference, importance, spec, shape)

    shape = shape_with("layers", "heads", "mlp_width", "expert_width")
    assert shape.spec.layers < spec.layers
    pruned = written(original, importance, shape, tmp_path / "thin")
    silence_what_was_cut(reference, importance, spec, shape, pruned)
    torch.testing.assert_close(logits_of(pruned), logits_of(reference), atol=3e-5, rtol=1e-5)
    assert json.loads((tmp_path / "thin/config.json").read_text())["model_type"] == spec.family
