"""The dense feed-forward, and the activations that it shares with the experts."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.batch import ForwardContext
from stillhouse.core.model.spec import MLPSpec
from stillhouse.kernels.layer.ops import Kernels, gated
from stillhouse.parallel.builder import WeightBuilder, WeightSlice
from stillhouse.parallel.layers import ColumnParallelLinear, RowParallelLinear

# By their names in Hugging Face configs.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}
# Those that the gate kernel computes -> its names for them.
FUSED_GATES = {"silu": "silu", "swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def gated_activation(gate_up: Tensor, activation: str, kernels: Kernels) -> Tensor:
    """Returns `activation(gate) * up` (Shazeer, 2020, arXiv:2002.05202) for `[rows, 2 * width]`, the gate first."""
    if activation in FUSED_GATES:
        return gated(gate_up, FUSED_GATES[activation], kernels)
    gate, up = gate_up.chunk(2, 1)
    return ACTIVATIONS[activation](gate) * up


def _input_slices(spec: MLPSpec, gate: str, up: str, local_features: range) -> list[WeightSlice]:
    if not spec.gated:
        return [WeightSlice(up, spec.width, local_features)]
    if gate != up:
        return [WeightSlice(module, spec.width, local_features) for module in (gate, up)]
    in_second_half = range(spec.width + local_features.start, spec.width + local_features.stop)
    return [WeightSlice(gate, 2 * spec.width, features) for features in (local_features, in_second_half)]


class MLP:
    """Computes this tensor-parallel rank's features of a dense feed-forward (Shoeybi et al., 2019, arXiv:1909.08053).

    `gate`, `up` and `down` are the projections' module names. The first two run as one matmul.
    """

    def __init__(self, build: WeightBuilder, spec: MLPSpec, hidden: int, *, gate: str, up: str, down: str) -> None:
        self.spec = spec
        local_features = build.mesh.tp.share(spec.width)
        self.up = ColumnParallelLinear(build, _input_slices(spec, gate, up, local_features), hidden, spec.bias)
        self.down_module = down
        self.down = RowParallelLinear(build, WeightSlice(down, spec.width, local_features), hidden, spec.bias)

    def _activate(self, kernels: Kernels, projected: Tensor) -> Tensor:
        if self.spec.gated:
            return gated_activation(projected, self.spec.activation, kernels)
        return ACTIVATIONS[self.spec.activation](projected)

    def features(self, x: Tensor, context: ForwardContext, entered: Tensor | None = None) -> Tensor:
        """Returns `[tokens, local features]`, after the activation.

        `entered` is `enter_tensor_parallel_region(x)`, if the caller has it.
        """
        projected = self.up(x, context.pack.mode, entered)
        features = context.saved_tensors.run("mlp_act", partial(self._activate, context.kernels), projected)
        context.pack.observer.mlp_features(self.down_module, features)
        return features

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.down(self.features(x, context), context.pack.mode)
