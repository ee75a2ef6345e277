"""Packs a model whose projections lie on the four-bit grid as compressed-tensors, which transformers and vLLM read.

These three tensors stand for a module's `weight`, `[out, in]`:

    weight_packed  int32 [out, in / 8]  eight codes in each, plus 8, with the first in the lowest four bits
    weight_scale   [out, in / 32]       each block's scale
    weight_shape   int64 [2]
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.names import TransformersNames
from stillhouse.core.checkpoint.hf.weight_formats import ROWS_PER_PIECE, as_stack, expert_matrices, split_stack
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.transformer import quantizable_weights
from stillhouse.core.utils.logging import log
from stillhouse.kernels.int4.grid_torch import BLOCK, LOWEST_CODE, nearest_codes, scales_of
from stillhouse.parallel.weight import Weight

CODE_BITS = 4
CODES_PER_WORD = 8
SCHEME = {
    "num_bits": CODE_BITS,
    "type": "int",
    "symmetric": True,
    "strategy": "group",
    "group_size": BLOCK,
    "dynamic": False,
}


def _blocks(matrix: StoredTensor, rows: range) -> Tensor:
    return matrix.read_rows(rows).view(len(rows), -1, BLOCK)


def _words(matrix: StoredTensor, rows: range) -> Tensor:
    blocks = _blocks(matrix, rows)
    codes = nearest_codes(blocks, scales_of(blocks)).int().view(len(rows), -1, CODES_PER_WORD) - LOWEST_CODE
    shifts = torch.arange(CODES_PER_WORD, dtype=torch.int32) * CODE_BITS
    return (codes << shifts).sum(2, dtype=torch.int32)


def _scales(matrix: StoredTensor, rows: range) -> Tensor:
    return scales_of(_blocks(matrix, rows))[..., 0]


def _packed(name: str, matrix: StoredTensor) -> Tensors:
    outputs, inputs = matrix.shape
    words = partial(_words, matrix)
    scales = partial(_scales, matrix)
    return {
        f"{name}_packed": StoredTensor.computed(
            (outputs, inputs // CODES_PER_WORD), torch.int32, words, ROWS_PER_PIECE
        ),
        f"{name}_scale": StoredTensor.computed((outputs, inputs // BLOCK), matrix.dtype, scales, ROWS_PER_PIECE),
        f"{name}_shape": StoredTensor.in_memory(torch.tensor(matrix.shape)),
    }


class Int4Packer:
    """Knows which of a model's tensors are packed, and what its `config.json` must then say.

    Args:
        spec: The model.
        config: Its `config.json`, without quantization.
    """

    def __init__(self, spec: ModelSpec, config: dict[str, Any]) -> None:
        self._spec = spec
        self._names = TransformersNames(config)
        self._stacks = expert_matrices(spec)
        self._packed: set[str] = set()
        self._unpacked: list[str] = []  # those that are rounded, and yet are written in full width
        self._unpacked_expert_layers: set[int | None] = set()
        weights = quantizable_weights(spec)
        for name, weight in weights.items():
            if weight.is_expert and not self._can_pack(name, weight):
                self._unpacked_expert_layers.add(spec.names.layer_of(name))
        for name, weight in weights.items():
            # vLLM runs all of a layer's experts' matrices in one kernel, so it needs them all in one format.
            has_unpacked_peer = weight.is_expert and spec.names.layer_of(name) in self._unpacked_expert_layers
            if self._can_pack(name, weight) and not has_unpacked_peer:
                self._packed.add(name)
            elif weight.is_rounded:
                self._unpacked.append(name)

    def _can_pack(self, name: str, weight: Weight) -> bool:
        """Returns whether transformers would load it packed. That takes a linear module, or experts one by one."""
        if not weight.is_rounded or weight.input_major:
            return False
        return name not in self._stacks or self._names.is_loaded(self._stacks[name][0][0])

    def with_stacks(self, weights: Tensors) -> Tensors:
        """Returns all tensors with the unpacked experts in stacks. Beside packed ones, transformers finds no others."""
        tensors = dict(weights)
        for stack, by_expert in self._stacks.items():
            first = by_expert[0][0]
            if self._packed and first in tensors and first not in self._packed:
                tensors[stack] = as_stack([[tensors.pop(name) for name in names] for names in by_expert])
        return tensors

    def pack(self, weights: Tensors) -> Tensors:
        """Returns some of the model's tensors as the files hold them."""
        tensors: Tensors = {}
        for name, tensor in weights.items():
            if name not in self._packed:
                tensors[name] = tensor
                continue
            matrices = split_stack(tensor, self._stacks[name]) if name in self._stacks else {name: tensor}
            for matrix_name, matrix in matrices.items():
                tensors |= _packed(matrix_name, matrix)
        return tensors

    def config_entries(self, weights: Tensors) -> dict[str, Any]:
        """Returns what `config.json` gains, given all of the model's tensors. It also says what could not be packed."""
        if self._unpacked:
            log.warning(
                "transformers or vLLM cannot load %d of this model's projections in packed form, such as %s. "
                "The export has their four-bit values in full width, from which llama.cpp's Q4_0 loses nothing",
                *(len(self._unpacked), self._unpacked[0]),
            )
        if not self._packed:
            return {}
        settings = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": SCHEME}},
            "ignore": self._ignored(weights),
        }
        return {"quantization_config": settings}

    def _ignored(self, weights: Tensors) -> list[str]:
        """Returns the modules that a reader might take for packed ones, by their stored names and by transformers'."""
        matrices = [name for name, tensor in weights.items() if len(tensor.shape) == 2 and name not in self._packed]
        stored = [name.removesuffix(".weight") for name in matrices if name.endswith(".weight")]
        packed = {self._names.module_name(name.removesuffix(".weight")) for name in self._packed}
        linear = [name for name, module in self._names.modules.items() if isinstance(module, torch.nn.Linear)]
        experts = [rf"re:.*\.{layer}\.(.*\.)?experts(\..*)?$" for layer in self._unpacked_expert_layers]
        return sorted({*stored, self._spec.names.head, *experts, *(name for name in linear if name not in packed)})
