"""RMSNorm (Zhang and Sennrich, 2019, arXiv:1910.07467) and LayerNorm (Ba et al., 2016, arXiv:1607.06450)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.batch import ForwardContext
from stillhouse.core.model.spec import NormSpec
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.layer.ops import Kernels, add_rms_norm, rms_norm
from stillhouse.kernels.matmul import upcast
from stillhouse.parallel.builder import WeightBuilder, WeightSlice
from stillhouse.parallel.collectives import all_reduce


class Norm:
    """Normalizes rows of `size` features. Every tensor-parallel rank holds the whole weight.

    With `per_head`, a rank applies it to its own heads only, so the ranks' gradients are summed.
    """

    def __init__(self, build: WeightBuilder, spec: NormSpec, module: str, size: int, *, per_head: bool = False) -> None:
        self.weight = build.replicated(f"{module}.weight", (size,), inside_shards=per_head)
        self.weight.is_zero_centered = spec.kind == "rms_plus_one"
        self.settings = NormSettings(spec.eps, offset=1.0 if self.weight.is_zero_centered else 0.0)
        self.bias = None
        if spec.kind == "layer":
            self.bias = build.replicated(f"{module}.bias", (size,), inside_shards=per_head)

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        if self.bias is not None:
            return F.layer_norm(x, self.weight.shape, self.weight.tracked(), self.bias.tracked(), self.settings.eps)
        return rms_norm(x, self.weight.tracked(), self.settings, kernels)

    def recomputable(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Returns the norm of `x`, as a part that `model.recompute=[norm]` covers."""
        return context.saved_tensors.run("norm", lambda hidden: self(hidden, context.kernels), x)

    def add_and_normalize(
        self, x: Tensor, pending_residual: Tensor | None, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """Returns `x + pending_residual`, and the norm of that sum. One kernel does both where it can."""
        if pending_residual is None:
            return x, self.recomputable(x, context)
        # LayerNorm has no such kernel. Recomputed, the kernel would keep both terms, and not only their sum.
        if self.bias is not None or context.saved_tensors.recomputes("norm"):
            x = x + pending_residual
            return x, self.recomputable(x, context)
        return add_rms_norm(x, pending_residual, self.weight.tracked(), self.settings, context.kernels)


class _ShardedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: "WideQKNorm", q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> Any:
        inputs = (q, k)
        weights = (q_weight, k_weight)
        # Ranks that share a KV head would each count it.
        squares = [upcast(x).square().sum(1) / part.replicas.size for x, part in zip(inputs, norm.parts, strict=True)]
        inverse_rms = (norm.mean_over_features(squares) + norm.settings.eps).rsqrt()  # [2, tokens, 1]
        ctx.norm = norm
        ctx.save_for_backward(inverse_rms, *inputs, *weights)
        return tuple((inputs[i] * inverse_rms[i] * weights[i]).to(q.dtype) for i in range(2))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        norm = ctx.norm
        inverse_rms, q, k, *weights = ctx.saved_tensors
        normalized = [q * inverse_rms[0], k * inverse_rms[1]]
        grad_normalized = [upcast(grads[i]) * weights[i] for i in range(2)]
        # Scaling the input does not change the result, so the part of the gradient along it is taken out. The ranks
        # that share a KV head have their gradients summed later, and each takes out its share.
        along = norm.mean_over_features([(grad_normalized[i] * normalized[i]).sum(1) for i in range(2)])
        grad_inputs = [
            (grad_normalized[i] - normalized[i] * along[i] / part.replicas.size) * inverse_rms[i]
            for i, part in enumerate(norm.parts)
        ]
        grad_weights = [(grads[i] * normalized[i]).sum(0) for i in range(2)]
        return None, *grad_inputs, *grad_weights


class WideQKNorm:
    """Normalizes all heads at once (OLMo Team, 2024, arXiv:2501.00656). `q` and `k` are this rank's features.

    Each tensor-parallel rank normalizes its own features by the root mean square of all of them. So the ranks add up
    one number for each token's q and one for its k, once in forward and once in backward.
    """

    def __init__(self, build: WeightBuilder, spec: NormSpec, q: WeightSlice, k: WeightSlice) -> None:
        self.tp = build.mesh.tp
        self.settings = NormSettings(spec.eps)
        self.parts = (q, k)
        (self.q_weight,) = build.fused([q], ".weight", axis=0, other=())
        (self.k_weight,) = build.fused([k], ".weight", axis=0, other=())

    def mean_over_features(self, local_sums: list[Tensor]) -> Tensor:
        """Returns the means over all ranks, `[2, tokens, 1]`, of this rank's sums for q and for k, each `[tokens]`."""
        terms = [total / part.features for total, part in zip(local_sums, self.parts, strict=True)]
        return all_reduce(torch.stack(terms), self.tp)[..., None]

    def __call__(self, q: Tensor, k: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """Normalizes q and k, each `[tokens, local features]`."""
        q_weight = self.q_weight.tracked()
        k_weight = self.k_weight.tracked()
        if self.tp.size == 1:
            return rms_norm(q, q_weight, self.settings, kernels), rms_norm(k, k_weight, self.settings, kernels)
        return _ShardedNorm.apply(self, q, k, q_weight, k_weight)
