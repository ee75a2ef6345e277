"""Adds an adapter to its base, lazily: each weight is merged in fp32 as it is read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.names import TransformersNames
from stillhouse.core.checkpoint.hf.peft_format import MERGE_IT, adapter_for, module_of, whole_tensor_keys
from stillhouse.core.checkpoint.hf.pretrained import Pretrained
from stillhouse.core.checkpoint.hf.surgery import untied
from stillhouse.core.checkpoint.hf.weight_formats import expert_matrices
from stillhouse.core.checkpoint.index import CARRIED
from stillhouse.core.checkpoint.rounding import Precision, kept_in_fp32, stochastically_rounded
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import UserError
from stillhouse.parallel.builder import Adapter
from stillhouse.parallel.expert_lora import tensor_prefix
from stillhouse.parallel.lora import EMBEDDING_DOWN, EMBEDDING_UP, LORA_DOWN, LORA_MAGNITUDE, LORA_UP, TOKEN_ROWS

ROWS_PER_PIECE = 1024  # a matrix is merged this many rows at a time


def _merged_module(
    base: StoredTensor, factors: Tensors, module: str, adapter: Adapter, input_major: bool
) -> StoredTensor:
    """Takes `module`'s adapter out of `factors`, and returns its `base` weight with that added.

    The weight is `[out, in]`, or `[in, out]` if `input_major`. A convolution's has further axes after those.
    """
    is_embedding = module + EMBEDDING_DOWN in factors  # it is [vocab, hidden], and the token is its input
    input_major |= is_embedding
    lora_a = factors.pop(module + (EMBEDDING_DOWN if is_embedding else LORA_DOWN))  # [rank, in]
    lora_b = factors.pop(module + (EMBEDDING_UP if is_embedding else LORA_UP))  # [out, rank]
    magnitude = factors.pop(module + LORA_MAGNITUDE, None)  # DoRA's: [out]

    def merged_rows(rows: range) -> Tensor:
        # LoRA (Hu et al., 2021, arXiv:2106.09685): W + scale * B A, or its transpose.
        a, b = lora_a.read_rows().flatten(1), lora_b.read_rows().flatten(1)
        left, right = (a.T, b.T) if input_major else (b, a)
        values = base.read_rows(rows)
        matrix = values.flatten(1).addmm_(left[rows.start : rows.stop], right, alpha=adapter.scale)
        # DoRA (Liu et al., 2024, arXiv:2402.09353): each output's weights are rescaled to a learned length.
        if magnitude is not None:
            by_output = matrix.T if input_major else matrix  # a view: [out, in]
            by_output *= (magnitude.read_rows().flatten() / by_output.norm(dim=1))[:, None]
        return values

    rows_per_piece = base.shape[0] if adapter.dora else ROWS_PER_PIECE  # DoRA's lengths may need every row
    return StoredTensor.computed(base.shape, torch.float32, merged_rows, rows_per_piece)


@lru_cache(maxsize=2)
def _read_ups(lora_b: StoredTensor, count: int) -> Tensor:
    """Returns a stack's B as `[experts, out, rank]`. An expert's columns lie apart, and its neighbours come next."""
    return lora_b.read_rows().unflatten(1, (-1, count)).permute(2, 0, 1).contiguous()


def _merge_stack(tensors: Tensors, spec: ModelSpec, stack: str, matrices: list[list[str]]) -> None:
    """Takes a stack's adapter out of `tensors`, and merges it into the stack, or into the experts' own `matrices`."""
    layer = spec.names.layer_of(stack)
    assert layer is not None
    experts = spec.expert_specs[layer]
    target = spec.names.module_name(stack)
    adapter = spec.adapters[target]
    lora_a, lora_b = (tensors.pop(tensor_prefix(target, spec.adapters) + suffix) for suffix in (LORA_DOWN, LORA_UP))

    def change(expert: int, outputs: slice) -> Tensor:
        a = lora_a.read_rows(range(expert * adapter.rank, (expert + 1) * adapter.rank))
        return (adapter.scale * _read_ups(lora_b, experts.count)[expert, outputs]) @ a  # [outputs, in]

    def merged_expert(base: StoredTensor, rows: range) -> Tensor:
        whole = change(rows.start, slice(None))
        return base.read_rows(rows).add_(whole.T if experts.storage == "interleaved" else whole)

    def merged_matrix(base: StoredTensor, expert: int, part: int, rows: range) -> Tensor:
        return base.read_rows().add_(change(expert, slice(part * len(rows), (part + 1) * len(rows))))

    if experts.storage != "separate":
        base = tensors[stack]
        tensors[stack] = StoredTensor.computed(base.shape, torch.float32, partial(merged_expert, base), rows=1)
        return
    for expert, names in enumerate(matrices):
        for part, name in enumerate(names):
            base = tensors[name]
            merge = partial(merged_matrix, base, expert, part)
            tensors[name] = StoredTensor.computed(base.shape, torch.float32, merge, rows=base.shape[0])


def _with_rows(table: StoredTensor, tokens: Sequence[int], trained: StoredTensor) -> StoredTensor:
    def replaced_rows(rows: range) -> Tensor:
        values = table.read_rows(rows)
        for index, token in enumerate(tokens):
            if token in rows:
                values[token - rows.start] = trained.read_rows(range(index, index + 1))
        return values

    return StoredTensor.computed(table.shape, torch.float32, replaced_rows, ROWS_PER_PIECE)


def _merge_token_rows(tensors: Tensors, spec: ModelSpec, is_tied: bool) -> None:
    """Takes the trained rows out of `tensors`, and puts them in their tables. `is_tied` is of the merged model."""
    trained = {module: tensors.pop(spec.names.module_name(module) + TOKEN_ROWS) for module in spec.token_rows}
    sources = {module: module for module in trained}  # whose rows each table gets
    if spec.head_rows_module is not None and not is_tied:
        sources[spec.names.head] = spec.head_rows_module
    for module, source in sources.items():
        name = f"{module}.weight"
        tensors[name] = _with_rows(tensors[name], spec.token_rows[source], trained[source])


def _merge_carried(tensors: Tensors, model: Pretrained) -> None:
    """Merges what the adapter holds for the modules that pass through the model, such as an audio encoder."""
    assert model.adapter_config is not None
    names = TransformersNames(model.config)
    carried = {names.target(name.removeprefix(CARRIED)): name for name in tensors if name.startswith(CARRIED)}
    left = dict(model.carried_adapter)
    for name, key in whole_tensor_keys(left).items():
        if name in carried:
            tensors[carried[name]] = left.pop(key)
    for module in {module_of(key) for key in left if key.endswith((LORA_DOWN, EMBEDDING_DOWN))}:
        if name := carried.get(f"{module}.weight", ""):
            adapter = adapter_for(module, model.adapter_config)
            tensors[name] = _merged_module(tensors[name], left, module, adapter, input_major=False)
    if left:
        raise UserError(f"{model.name} holds {min(left)}, which cannot be merged here. {MERGE_IT}")


def merged(model: Pretrained) -> Pretrained:
    """Returns the plain model that computes what `model` does."""
    spec = model.spec
    names = spec.names

    def with_whole_tensors() -> Tensors:
        tensors = model.weights()
        # The tensors that the adapter holds whole take the place of the base's.
        replacements = {base_name: tensors.pop(adapter_name) for base_name, adapter_name in spec.replaced.items()}
        return tensors | replacements

    plain_spec = replace(spec, adapters={}, replaced={}, replaced_frozen=frozenset(), token_rows={})
    plain = replace(
        model, spec=plain_spec, weights=with_whole_tensors, adapter_config=None, base=None, carried_adapter={}
    )
    # An adapter changes the embedding or the head alone, so after the merge they cannot be one tensor.
    if spec.adapter_on(names.embedding) or spec.adapter_on(names.head) or names.head in spec.token_rows:
        plain = untied(plain)

    def weights() -> Tensors:
        tensors = plain.weights()
        _merge_token_rows(tensors, spec, plain.spec.tied)
        for stack, matrices in expert_matrices(spec).items():
            if spec.adapter_on(stack):
                _merge_stack(tensors, spec, stack, matrices)
        # Adapters go by the names of transformers' modules, which in some families are not the stored names.
        for name in [name for name in tensors if name.endswith(".weight") and not name.startswith(CARRIED)]:
            module = names.module_name(name).removesuffix(".weight")
            if module in spec.adapters and not names.is_stack(name):
                input_major = names.input_major and name != plain.spec.head_name  # a head is [out, in] in every family
                tensors[name] = _merged_module(tensors[name], tensors, module, spec.adapters[module], input_major)
        if model.carried_adapter:
            _merge_carried(tensors, model)
        return tensors

    return replace(plain, weights=weights)


def merged_for_export(model: Pretrained, dtype: torch.dtype | None = None) -> Pretrained:
    """Returns the merged model in `dtype`, or else in its base's dtypes, rounded so that the adapter's change stays."""
    base = model.base
    assert base is not None
    plain = merged(model)

    def weights() -> Tensors:
        source = base.weights()
        precision = Precision(kept_fp32=kept_in_fp32(source))
        rounded = {}
        for name, tensor in plain.weights().items():
            own_dtype = source.get(name, source[base.spec.embedding_name]).dtype  # a tied head has no tensor there
            wanted = own_dtype if name.startswith(CARRIED) else dtype or own_dtype
            rounded[name] = tensor if precision.keeps(name) else stochastically_rounded(tensor, wanted)
        return rounded

    return replace(plain, weights=weights)
