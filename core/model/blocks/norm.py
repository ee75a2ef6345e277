"""RMSNorm (Zhang and Sennrich, 2019, arXiv:1910.07467) and LayerNorm (Ba et al., 2016, arXiv:1607.06450)."""

import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.context import Context
from stillhouse.core.model.spec import NormSpec
from stillhouse.kernels.layer.norm_torch import NormSettings
from stillhouse.kernels.layer.ops import Kernels, add_rms_norm, rms_norm
from stillhouse.parallel.builder import Builder


class Norm:
    """Every tensor-parallel rank holds the whole weight.

    With `per_head`, a rank applies it to its own heads only, so the ranks' gradients are summed.
    """

    def __init__(self, build: Builder, spec: NormSpec, module: str, size: int, *, per_head: bool = False) -> None:
        self.settings = NormSettings(spec.eps, offset=1.0 if spec.kind == "rms_plus_one" else 0.0)
        self.weight = build.replicated(f"{module}.weight", (size,), inside_shards=per_head)
        self.bias = None
        if spec.kind == "layer":
            self.bias = build.replicated(f"{module}.bias", (size,), inside_shards=per_head)

    def __call__(self, x: Tensor, kernels: Kernels) -> Tensor:
        """`x` is `[rows, size]`."""
        if self.bias is not None:
            return F.layer_norm(x, self.weight.shape, self.weight.tracked(), self.bias.tracked(), self.settings.eps)
        return rms_norm(x, self.weight.tracked(), self.settings, kernels)

    def recomputable(self, x: Tensor, context: Context) -> Tensor:
        """The norm of `x`, as a part that `model.recompute=[norm]` covers."""
        return context.saved_tensors.run("norm", lambda hidden: self(hidden, context.kernels), x)

    def add_and_normalize(self, x: Tensor, pending_residual: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        """`x + pending_residual`, and the norm of that sum. One kernel does both where it can."""
        if pending_residual is None:
            return x, self.recomputable(x, context)
        # LayerNorm has no such kernel. Recomputed, the kernel would keep both terms, and not only their sum.
        if self.bias is not None or context.saved_tensors.recomputes("norm"):
            x = x + pending_residual
            return x, self.recomputable(x, context)
        return add_rms_norm(x, pending_residual, self.weight.tracked(), self.settings, context.kernels)
