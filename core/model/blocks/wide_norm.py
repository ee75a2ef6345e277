"""QK norm over all heads at once (OLMo Team, 2024, arXiv:2501.00656), where tensor parallelism has split the heads.

Each rank normalizes its own features by the root mean square of all of them, so the ranks add up one number for each
token's q and one for its k: once in forward, and once in backward.
"""

from typing import Any

import torch
from torch import Tensor

from stillhouse.core.model.spec import NormSpec
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.layer.ops import Kernels, rms_norm
from stillhouse.kernels.matmul import upcast
from stillhouse.parallel.builder import Builder, WeightSlice
from stillhouse.parallel.collectives import all_reduce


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
    """`q` and `k` are this rank's features of the two norms' weights."""

    def __init__(self, build: Builder, spec: NormSpec, q: WeightSlice, k: WeightSlice) -> None:
        self.tp = build.mesh.tp
        self.settings = NormSettings(spec.eps, offset=0.0)
        self.parts = (q, k)
        (self.q_weight,) = build.fused([q], ".weight", axis=0, other=())
        (self.k_weight,) = build.fused([k], ".weight", axis=0, other=())

    def mean_over_features(self, local_sums: list[Tensor]) -> Tensor:
        """From this rank's sums for q and for k, each `[tokens]`, to the means over all ranks, `[2, tokens, 1]`."""
        terms = [total / part.features for total, part in zip(local_sums, self.parts, strict=True)]
        return all_reduce(torch.stack(terms), self.tp)[..., None]

    def __call__(self, q: Tensor, k: Tensor, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """Both are `[tokens, local features]`."""
        q_weight = self.q_weight.tracked()
        k_weight = self.k_weight.tracked()
        if self.tp.size == 1:
            return rms_norm(q, q_weight, self.settings, kernels), rms_norm(k, k_weight, self.settings, kernels)
        return _ShardedNorm.apply(self, q, k, q_weight, k_weight)
