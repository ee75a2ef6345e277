"""Forward hooks, through which pruning and the hidden-state loss see a pass's activations."""

from collections.abc import Callable, Collection

from torch import Tensor


class Observer:
    """Receives the activations of the pass whose `Pack` holds it. This base class ignores them.

    A recomputed part calls its hooks again.
    """

    layers: Collection[int] = ()  # those for which `layer_output` is called, since that costs them a fused add
    needs_whole_experts = False  # whether `expert_rows` must get all of a layer's rows in one call

    def layer_output(self, layer: int, before: Tensor, after: Tensor) -> Tensor:
        """Sees the residual stream around a layer, each `[local tokens, hidden]`. Returns the next layer's input."""
        return after

    def block_input(self, x: Tensor) -> None:
        """Sees the input of a mixer or a feed-forward, after its norm: `[local tokens, hidden]`."""

    def mixer_features(self, layer: int, features: Tensor) -> None:
        """Sees the input of a mixer's output projection: `[tokens, local features]`."""

    def mlp_features(self, down: str, features: Tensor) -> None:
        """Sees the input of the down projection whose module name is `down`: `[tokens, local features]`."""

    def expert_rows(
        self, layer: int, features: Tensor, outputs: Tensor, ends: Tensor, send: Callable[[Tensor], Tensor]
    ) -> None:
        """Sees the input of the local experts' down projections, and this tensor-parallel rank's term of the output.

        Both have a row for each token that an expert got, and `ends` says where each expert's rows end. `send` takes
        any `[tokens, columns]` to those rows. It is a collective.
        """


NO_OBSERVER = Observer()
