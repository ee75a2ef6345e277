"""Moves a model's optional vision encoder from the tensors that it carries into the model itself, and back."""

from dataclasses import replace
from functools import cache

from stillhouse.core.checkpoint.hf.pretrained import Pretrained, check_tensor
from stillhouse.core.checkpoint.index import CARRIED
from stillhouse.core.checkpoint.tensors import Tensors
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.spec.freezing import is_visual
from stillhouse.core.model.transformer import weight_shapes
from stillhouse.core.utils.errors import UserError


def with_vision(model: Pretrained) -> Pretrained:
    """`model` with its optional vision encoder. One that has none, or has it already, stays as it is."""
    if not model.spec.leaves_out_vision:
        return model
    spec = model.spec.with_vision()

    def weights() -> Tensors:
        tensors = dict(model.weights())
        for name, shape in weight_shapes(spec).items():
            if name in tensors:
                continue
            if CARRIED + name not in tensors:
                raise UserError(f"Images need the vision encoder of {model.name}, which has no tensor {name}")
            tensors[name] = tensors.pop(CARRIED + name)
            check_tensor(model.name, name, tensors[name], shape)
        return tensors

    # Not cached with an adapter, since merging takes its tensors out of the result.
    if model.base is not None:
        return replace(model, spec=spec, weights=weights, base=with_vision(model.base))
    return replace(model, spec=spec, weights=cache(weights))


def with_vision_carried(weights: Tensors, spec: ModelSpec) -> Tensors:
    """The tensors by the names that they have without the optional encoder. So its use changes no model's identity."""
    if spec.optional_vision is None:
        return weights

    def is_built(name: str) -> bool:
        return is_visual(spec, name) and not name.startswith(CARRIED) and not spec.in_adapter(name)

    return {CARRIED + name if is_built(name) else name: tensor for name, tensor in weights.items()}
