"""Folds an adapter into its base."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from stillhouse.core.checkpoint.pretrained import Pretrained
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.checkpoint.vocabulary import untied
from stillhouse.parallel.lora import EMBEDDING_DOWN, EMBEDDING_UP, LORA_DOWN, LORA_MAGNITUDE, LORA_UP

MERGED_ROWS = 1024


def _merge(
    base: StoredTensor, down: StoredTensor, up: StoredTensor, magnitude: StoredTensor | None,
    scale: float, input_major: bool, rows: range,
) -> Tensor:  # fmt: skip
    left, right = (down.read_rows().T, up.read_rows().T) if input_major else (up.read_rows(), down.read_rows())
    block = base.read_rows(rows).addmm_(left[rows.start : rows.stop], right, alpha=scale)
    if magnitude is not None:  # then the block is the whole matrix
        by_output = block.T if input_major else block
        by_output *= (magnitude.read_rows() / by_output.norm(dim=1))[:, None]
    return block


def merged(model: Pretrained) -> Pretrained:
    """A plain model. Its weights are computed in fp32 as they are read, a block at a time."""
    spec, names = model.spec, model.spec.names

    def with_whole_tensors() -> Tensors:
        tensors = model.weights()
        whole = {name: tensors.pop(key) for name, key in spec.replaced.items()}
        return tensors | whole

    plain_spec = replace(spec, adapters={}, replaced={}, replaced_frozen=frozenset())
    plain = replace(model, spec=plain_spec, weights=with_whole_tensors, adapter_config=None, base=None)
    if spec.adapter_on(names.embedding) or spec.adapter_on(names.head):
        plain = untied(plain)

    def weights() -> Tensors:
        tensors = plain.weights()
        stored_names = {names.module_name(name): name for name in tensors}
        for module, adapter in spec.adapters.items():
            name = stored_names[f"{module}.weight"]
            base, is_embedding = tensors[name], name == spec.embedding_name
            ends = (EMBEDDING_DOWN, EMBEDDING_UP) if is_embedding else (LORA_DOWN, LORA_UP)
            down, up = (tensors.pop(module + end) for end in ends)
            input_major = is_embedding or (names.input_major and name != plain.spec.head_name)
            make = partial(
                _merge, base, down, up, tensors.pop(module + LORA_MAGNITUDE, None), adapter.scale, input_major
            )
            tensors[name] = StoredTensor.made(
                base.shape, base.dtype, make, base.shape[0] if adapter.dora else MERGED_ROWS
            )
        return tensors

    return replace(plain, weights=weights)
