"""A layer: a token mixer and a feed-forward, each behind a norm."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from stillhouse.core.model.blocks import MLP, Context, Norm
from stillhouse.core.model.experts import MixtureOfExperts
from stillhouse.core.model.mixers import Attention, DeltaNet
from stillhouse.core.model.spec import ModelSpec
from stillhouse.parallel.builder import Builder
from stillhouse.parallel.mesh import Group, Mesh


def stream_site(name: str, mesh: Mesh) -> str:
    """For dropout on the residual stream: ranks that hold the same tokens must draw the same mask."""
    return f"{name} {mesh.tp.index if mesh.sequence_parallel else 0}"


class Layer:
    def __init__(self, build: Builder, spec: ModelSpec, layer: int, kv_replicas: Group, dispatch: str) -> None:
        names, prefix = spec.names, f"{spec.names.layers}.{layer}"
        self.dropout, self.site = spec.dropout.residual, stream_site(prefix, build.mesh)
        self.mixer_norm = Norm(build, spec, f"{prefix}.{names.attention_norm}")
        self.mixer = (
            DeltaNet(build, spec, layer) if spec.is_recurrent(layer) else Attention(build, spec, layer, kv_replicas)
        )
        self.mixer_out_norm = (
            Norm(build, spec, f"{prefix}.{names.attention_out_norm}") if names.attention_out_norm else None
        )
        self.mlp_norm = Norm(build, spec, f"{prefix}.{names.mlp_norm}")
        self.mlp: MLP | MixtureOfExperts
        if spec.is_sparse(layer):
            self.mlp = MixtureOfExperts(build, spec, layer, dispatch)
        else:
            self.mlp = MLP(
                build, spec, [f"{prefix}.{name}" for name in (*names.mlp_in, names.mlp_out)], spec.intermediate
            )
        self.mlp_out_norm = Norm(build, spec, f"{prefix}.{names.mlp_out_norm}") if names.mlp_out_norm else None

    def _branch(self, out: Tensor, norm: Norm | None, name: str, context: Context) -> Tensor:
        return context.pack.mode.drop(norm.of(out, context) if norm else out, self.dropout, f"{self.site} {name}")

    def __call__(self, x: Tensor, owed: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        """The residual stream is `x + owed`, going in and coming out: each norm adds as it reads."""
        run, mixer = context.stash.run, self.mixer

        def mixer_out(mixed: Tensor) -> Tensor:
            return self._branch(mixer.out(mixed, context.pack.mode), self.mixer_out_norm, "mixer", context)

        x, normed = self.mixer_norm.after_adding(x, owed, context)
        mixed = run(
            "attn", partial(mixer.mix, context), *run("attn_up_proj", lambda h: mixer.project(h, context), normed)
        )
        if context.stash.recomputes("attn_down_proj"):
            x, owed = run("attn_down_proj", lambda h, residual: residual + mixer_out(h), mixed, x), None
        else:
            owed = mixer_out(mixed)
        x, normed = self.mlp_norm.after_adding(x, owed, context)
        return x, self._branch(run("mlp", lambda h: self.mlp(h, context), normed), self.mlp_out_norm, "mlp", context)


def _whole_layer(layer: Layer, context: Context, x: Tensor) -> Tensor:
    x, owed = layer(x, None, context)
    return x + owed


def run_layers(layers: Sequence[Layer], contexts: Sequence[Context], x: Tensor) -> Tensor:
    owed = None
    for layer, context in zip(layers, contexts, strict=True):
        with context.stash.layer():
            if context.stash.recomputes("layer"):
                x = context.stash.run("layer", partial(_whole_layer, layer, context), x)
            else:
                x, owed = layer(x, owed, context)
    return x if owed is None else x + owed
