"""Reads the checkpoints that quantizers write, as lazy unquantized tensors. Each is unpacked on its reader's device.

bitsandbytes and compressed-tensors unpack their own formats. GPTQ's and AWQ's are unpacked here, since importing
GPTQModel, their library, fetches kernels from the Hub and changes PyTorch's allocator for the whole process.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stillhouse.core.checkpoint.hf.weight_formats import dequantize_fp8, unpack_mxfp4
from stillhouse.core.checkpoint.tensors import StoredTensor, Tensors
from stillhouse.core.model.memory.quantize import import_quantizer
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.utils.errors import UserError, import_extra
from stillhouse.parallel.boxes import Shape, slices

Settings = dict[str, Any]  # a model's `quantization_config`
CPU = torch.device("cpu")
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a packed word each of eight neighbouring outputs lies

# By method: the settings that change the format, and the values that are read here. The first is the default.
SUPPORTED: dict[str, dict[str, tuple[Any, ...]]] = {
    "fp8": {},
    "mxfp4": {},
    "bitsandbytes": {},
    "gptq": {
        "bits": (4, 2, 8),
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "pack_dtype": ("int32",),
        "dynamic": (None,),
        "rotation": (None,),
    },
    "awq": {"bits": (4,), "version": ("gemm", "GEMM"), "format": ("gemm",), "zero_point": (True,)},
    "compressed-tensors": {
        "quantization_status": ("compressed",),
        "transform_config": (None,),
        "kv_cache_scheme": (None,),
    },
}


def stated_quantization(config: dict[str, Any]) -> Settings:
    """Returns the `quantization_config` in a `config.json`, which is empty for an unquantized model."""
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # the first of these named no method
        return settings | {"quant_method": "bitsandbytes"}
    return settings


def unsupported_setting(settings: Settings) -> str | None:
    """Returns the first of the settings whose format is not read here, as `key=value`."""
    method = settings.get("quant_method")
    if settings and method not in SUPPORTED:
        return f"quant_method={method!r}"
    for key, values in SUPPORTED.get(str(method), {}).items():
        if settings.get(key) not in (None, {}, *values):
            return f"{key}={settings[key]!r}"
    return None


def quantizes_activations(settings: Settings) -> bool:
    """Returns whether transformers also rounds the inputs of such a model's projections, on any device."""
    schemes = (settings.get("config_groups") or {}).values()
    has_input_scheme = any(scheme.get("input_activations") for scheme in schemes)
    return has_input_scheme or bool(settings.get("load_in_8bit"))


class _Matrix(NamedTuple):
    """A quantized module's weight, `[out, in]`."""

    shape: Shape
    dtype: torch.dtype
    parts: Tensors  # the stored tensors that it is made from, by their names within the module
    unpack: Callable[[dict[str, Tensor]], Tensor]  # from those


def _bitsandbytes(settings: Settings, name: str, module: Tensors) -> _Matrix | None:
    parts = {part: tensor for part, tensor in module.items() if part != "bias"}
    if "SCB" in parts:  # eight bits, with a scale for each row

        def unpack_8bit(values: dict[str, Tensor]) -> Tensor:
            return import_quantizer().int8_vectorwise_dequant(values["weight"], values["SCB"])

        return _Matrix(parts["weight"].shape, torch.float32, parts, unpack_8bit)
    stated = next((tensor for part, tensor in parts.items() if ".quant_state." in part), None)
    if stated is None:
        return None
    library = import_quantizer()
    state = json.loads(stated.read(CPU).numpy().tobytes())

    def unpack_4bit(values: dict[str, Tensor]) -> Tensor:
        codes = values.pop("weight")
        quant_state = library.QuantState.from_dict(values, codes.device)
        # One long row: on AVX-512, bitsandbytes 0.50 unpacks blocks that straddle rows with the wrong scales.
        quant_state.shape = torch.Size([1, quant_state.shape.numel()])
        return library.dequantize_4bit(codes, quant_state).reshape(state["shape"])

    return _Matrix(tuple(state["shape"]), getattr(torch, state["dtype"]), parts, unpack_4bit)


def _codes(words: Tensor, bits: int) -> Tensor:
    """Splits int32 `[..., words]` into `[..., words, 32 / bits]`, the lowest bits first."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts) & (2**bits - 1)


def _gptq(settings: Settings, name: str, module: Tensors) -> _Matrix | None:
    """Reads GPTQ (Frantar et al., 2022, arXiv:2210.17323), which packs along the inputs and may reorder its groups."""
    if "qweight" not in module:
        return None
    bits = settings.get("bits", 4)
    is_first_format = "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format"))
    parts = {part: module[part] for part in ("qweight", "qzeros", "scales", "g_idx")}
    (inputs,) = parts["g_idx"].shape
    outputs = parts["scales"].shape[1]

    def unpack(values: dict[str, Tensor]) -> Tensor:
        codes = _codes(values["qweight"].T, bits).flatten(1)[:, :inputs]  # [out, in]
        zeros = values["qzeros"]
        if is_first_format:  # it stores each zero less one, and a zero of 0 borrows from its neighbour
            zeros = zeros + sum(1 << shift for shift in range(0, 32, bits))
        zeros = _codes(zeros, bits).flatten(1)[:, :outputs]  # [groups, out]
        groups = values["g_idx"].long()
        return (codes - zeros[groups].T) * values["scales"][groups].T

    return _Matrix((outputs, inputs), parts["scales"].dtype, parts, unpack)


def _awq(settings: Settings, name: str, module: Tensors) -> _Matrix | None:
    """Reads AWQ (Lin et al., 2023, arXiv:2306.00978), which packs along the outputs."""
    if "qweight" not in module:
        return None
    parts = {part: module[part] for part in ("qweight", "qzeros", "scales")}
    groups, outputs = parts["scales"].shape

    def unpack(values: dict[str, Tensor]) -> Tensor:
        codes, zeros = (_codes(values[part], 4)[..., AWQ_PLACES].flatten(1) for part in ("qweight", "qzeros"))
        by_group = codes.view(groups, -1, outputs) - zeros[:, None]  # [groups, inputs of a group, out]
        return (by_group * values["scales"][:, None]).flatten(0, 1).T

    return _Matrix((outputs, parts["qweight"].shape[0]), parts["scales"].dtype, parts, unpack)


def _compressed_tensors(settings: Settings, name: str, module: Tensors) -> _Matrix | None:
    if "weight_scale" not in module:
        return None
    import_extra("compressed_tensors", "compressed-tensors", "A compressed-tensors checkpoint")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.utils.match import match_name

    schemes = [scheme for scheme in settings["config_groups"].values() if scheme.get("weights")]
    # A scheme that names the module comes before one for its whole class.
    named = [scheme for scheme in schemes if any(match_name(name, target) for target in scheme["targets"])]
    of_class = [scheme for scheme in schemes if ("Embedding" if "embed" in name else "Linear") in scheme["targets"]]
    stated = (named or of_class or schemes)[0]
    scheme = QuantizationScheme.model_validate(stated)
    compressor = BaseCompressor.get_value_from_registry(stated.get("format") or settings["format"])
    parts = {part: module[part] for part in compressor.compression_param_names(scheme) if part.startswith("weight")}

    def unpack(values: dict[str, Tensor]) -> Tensor:
        return compressor.decompress(values, scheme)["weight"]

    if "weight_shape" in parts:
        return _Matrix(tuple(parts["weight_shape"].read(CPU).tolist()), parts["weight_scale"].dtype, parts, unpack)
    like = unpack({part: torch.empty(each.shape, dtype=each.dtype, device="meta") for part, each in parts.items()})
    return _Matrix(tuple(like.shape), like.dtype, parts, unpack)


READERS = {"bitsandbytes": _bitsandbytes, "gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}


def _fill(matrix: _Matrix, input_major: bool, target: Tensor, offset: Shape) -> None:
    values = matrix.unpack({name: part.read(target.device) for name, part in matrix.parts.items()}).to(matrix.dtype)
    target.copy_((values.T if input_major else values)[slices(offset, tuple(target.shape))])


def _by_module(stored: Tensors) -> dict[str, Tensors]:
    """Groups the tensors by their module. bitsandbytes has some below the weight, such as `weight.absmax`."""
    modules: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in stored.items():
        module = name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]
        modules[module][name.removeprefix(f"{module}.")] = tensor
    return modules


def dequantized(stored: Tensors, settings: Settings, spec: ModelSpec) -> Tensors:
    """Returns `stored`, with one lazy tensor in place of the parts of each quantized weight."""
    method = settings.get("quant_method")
    if method not in READERS:
        return unpack_mxfp4(dequantize_fp8(stored, settings.get("weight_block_size")))
    tensors = dict(stored)
    for name, module in _by_module(stored).items():
        try:
            matrix = READERS[method](settings, name, module)
        except (KeyError, ValueError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
            raise UserError(f"{name} cannot be read as {method}: {reason}") from error
        if matrix is None:
            continue
        for part in matrix.parts:
            del tensors[f"{name}.{part}"]
        # Quantizers turn GPT-2's projections into ordinary ones.
        input_major = spec.names.input_major and name != spec.names.head
        shape = matrix.shape[::-1] if input_major else matrix.shape
        fill = partial(_fill, matrix, input_major)
        tensors[f"{name}.weight"] = StoredTensor.derived(shape, matrix.dtype, fill, rows=shape[0])
    if tensors == stored:
        raise UserError(
            f"config.json has a quantization_config for {method}, but no weight is stored in that format. "
            "If the model has been dequantized, remove that entry"
        )
    return tensors
