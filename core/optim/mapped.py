"""Mapped optimizers: any `torch.optim.Optimizer`, run on whole tensors that are mapped from the shards and back.

Each tensor has one owner among the ranks of its pipeline stage. In a step, the owner gathers the tensor's gradient, its
optimizer updates its fp32 copy, and the new values are scattered into the master weights. So the optimizer sees the
same tensors on every layout, and knows nothing of any.
"""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stillhouse.core.model.transformer import Transformer
from stillhouse.core.optim.matrices import TensorPart, expert_parts, fused_parts
from stillhouse.core.optim.muon import Muon
from stillhouse.core.optim.named_state import NamedState, UnsavableError
from stillhouse.core.optim.param_groups import OptimizerFunction
from stillhouse.core.utils.errors import UserError, on_every_rank
from stillhouse.core.utils.logging import log, rank_log
from stillhouse.core.utils.user_code import describe_exception
from stillhouse.parallel.boxes import Box
from stillhouse.parallel.collectives import gather_objects
from stillhouse.parallel.zero.owners import ExchangeRound, OwnerExchange

BoxViews = Iterable[tuple[Box, Tensor]]


def _select_views(
    views: BoxViews, names: Collection[str], parts: Mapping[str, Sequence[TensorPart]]
) -> Iterator[tuple[Box, Tensor]]:
    """Yields the views of the named tensors, with those of the parts in place of each tensor that has some."""
    for box, view in views:
        if box.name in names and box.name in parts:
            yield from filter(None, (part.within(box, view) for part in parts[box.name]))
        elif box.name in names:
            yield box, view


class MappedOptimizer:
    """Runs one optimizer function on the weights that share it and a learning rate. All ranks make the same calls.

    Args:
        name: `muon`, or the config's name for `function`.
        function: Makes the optimizer of the tensors that this rank owns.
        weight_decays: The weights that it updates on any rank, each with its decoupled weight decay.
        model: The model that has those weights.
        masters: This rank's boxes of the fp32 weights. Over all ranks, each element comes once.
        gradients: The same boxes of the reduced gradient.
    """

    def __init__(
        self,
        name: str,
        function: OptimizerFunction,
        weight_decays: Mapping[str, float],
        model: Transformer,
        masters: BoxViews,
        gradients: BoxViews,
    ) -> None:
        self.name = name
        self.is_built_in = function is Muon
        self._function = function
        self._mesh = mesh = model.mesh

        # The projections in a fused matrix have no Hugging Face names, so a user's function gets that matrix whole.
        parts = expert_parts(model.spec) | (fused_parts(model.spec) if self.is_built_in else {})
        self._weight_decays = dict(weight_decays)
        for stored, decay in weight_decays.items():
            self._weight_decays |= {part.name: decay for part in parts.get(stored, ())}

        master_views = list(_select_views(masters, weight_decays, parts))
        self._boxes = [box for box, _ in master_views]
        self._masters = [view for _, view in master_views]
        self._gradients = [view for _, view in _select_views(gradients, weight_decays, parts)]
        boxes_by_rank = gather_objects(self._boxes, mesh.host)
        self._exchange = OwnerExchange([boxes_by_rank[rank] for rank in mesh.stage.ranks], mesh.stage, mesh.device)
        self.reset()

    def reset(self) -> None:
        """Gathers the master weights, and makes the optimizer anew."""
        # The old tensors are dropped before the new ones take their room.
        self._optimizer: Optimizer | None = None  # stays None on a rank that owns nothing
        self._parameters: dict[str, nn.Parameter] = {}
        self._groups: list[dict] = []
        self.state = NamedState(None, {})
        self._has_stepped = False
        self._parameters = {name: nn.Parameter(whole) for name, whole in self._gather_weights().items()}
        self._optimizer = on_every_rank(self._mesh.host, self._make_optimizer)
        self.state = NamedState(self._optimizer, self._parameters)

        # Which groups a rank has depends on what it owns, so their rates are compared over all ranks.
        self._groups = [group for group in self._optimizer.param_groups if group["params"]] if self._optimizer else []
        rates = [float(group["lr"]) for group in self._groups]
        all_rates = sorted({rate for of_rank in gather_objects(rates, self._mesh.host) for rate in of_rank})
        highest = all_rates[-1]
        self._lr_ratios = [rate / highest if highest else 1.0 for rate in rates]
        if len(all_rates) > 1:
            ratios = ", ".join(f"{rate / highest:.3g}" for rate in all_rates)
            log.info("%s made groups of unlike learning rates. They get %s times the run's", self.name, ratios)

    def _gather_weights(self) -> dict[str, Tensor]:
        # A tensor that lies whole in its owner's shard needs no copy. In one process, nearly all do.
        in_place = {
            box.name: view
            for box, view in zip(self._boxes, self._masters, strict=True)
            if box.size == box.global_shape and view.is_contiguous()
        }
        wholes = {
            name: in_place[name] if name in in_place else torch.empty(shape, device=self._mesh.device)
            for name, shape in self._exchange.owned.items()
        }
        for exchange_round in self._exchange.rounds:
            self._exchange.gather(exchange_round, self._masters, wholes)
        return wholes

    def _error(self, problem: str) -> UserError:
        rank = f" on rank {self._mesh.rank}" if self._mesh.world.size > 1 else ""
        return UserError(f"The optimizer {self.name}{rank} {problem}")

    def _make_optimizer(self) -> Optimizer | None:
        parameters = self._parameters
        if not parameters:
            return None
        try:
            optimizer = self._function(dict(parameters))
        except Exception as error:
            raise self._error(
                f"raised {describe_exception(error)}. It gets one argument: a dict of the tensors that the rank owns, "
                f"which may be any of them. Here they are {len(parameters)}, such as {next(iter(parameters))}"
            ) from error
        if not isinstance(optimizer, Optimizer):
            raise self._error(f"returned {optimizer!r:.60}. It must return one torch.optim.Optimizer")

        kind = type(optimizer).__name__
        taken = {tensor for group in optimizer.param_groups for tensor in group["params"]}
        if not taken <= set(parameters.values()):
            raise self._error(f"gave {kind} tensors that are not the model's. Pass on those that it gets, not copies")
        if left_out := [name for name, parameter in parameters.items() if parameter not in taken]:
            raise self._error(
                f"left out {len(left_out)} of its tensors, such as {left_out[0]}. Give all to {kind}. "
                "optim.groups gives some weights another optimizer, and model.freeze freezes them"
            )
        if not all(isinstance(group.get("lr"), int | float | Tensor) for group in optimizer.param_groups):
            raise self._error(f"returned {kind} without a number as `lr` in each group, so the run cannot set its rate")
        try:
            inspect.signature(optimizer.step).bind()
        except TypeError as error:
            raise self._error(
                f"returned {kind}, whose step cannot be called without arguments ({error}). "
                "A step has one gradient, so choose an optimizer that needs no closure"
            ) from None
        return optimizer

    @torch.no_grad()
    def step(self, lr: float, grad_scale: float) -> UserError | None:
        """Updates the master weights. If the user's optimizer raises, this finishes its transfers and returns that."""
        for group, ratio in zip(self._groups, self._lr_ratios, strict=True):
            group["lr"] = lr * ratio
        rounds = self._exchange.rounds
        failure = None
        # Muon keeps nothing across matrices, so it can step after each round, with only that round's gradients in
        # memory. Any other optimizer may count its steps, and takes one.
        rounds_by_update = [[each] for each in rounds] if self.is_built_in else [rounds]
        for update_rounds in rounds_by_update:
            for exchange_round in update_rounds:
                self._gather_gradients(exchange_round, grad_scale)
            names = [name for exchange_round in update_rounds for name in exchange_round.owned]
            failure = self._update(names)
            for exchange_round in update_rounds:
                self._exchange.scatter(exchange_round, self._masters, self._parameters)
        if not self._has_stepped:
            self.state_views()  # warns now, and not hours later, if the state cannot be saved
        self._has_stepped = True
        return failure

    def _gather_gradients(self, exchange_round: ExchangeRound, grad_scale: float) -> None:
        """Gives each parameter a new tensor as its gradient, which the optimizer may change or keep."""
        gradients = {name: torch.empty_like(self._parameters[name]) for name in exchange_round.owned}
        self._exchange.gather(exchange_round, self._gradients, gradients)
        for name, gradient in gradients.items():
            self._parameters[name].grad = gradient if grad_scale == 1 else gradient.mul_(grad_scale)

    def _update(self, names: list[str]) -> UserError | None:
        """Decays the weights of these names and steps the optimizer. Only they have gradients."""
        if self._optimizer is None or not names:
            return None
        rates = {parameter: group["lr"] for group in self._groups for parameter in group["params"]}
        for name in names:
            if decay := self._weight_decays[name]:
                self._parameters[name].mul_(1 - rates[self._parameters[name]] * decay)
        try:
            self._optimizer.step()
        except Exception as error:
            if self.is_built_in:
                raise
            failure = self._error(f"raised {describe_exception(error)} in its step, so the weights are partly updated")
            failure.__cause__ = error
            return failure
        finally:
            for name in names:
                self._parameters[name].grad = None
        return None

    def state_views(self) -> list[tuple[Box, Tensor]]:
        """Returns the state of the tensors that this rank owns, as the checkpoint's tensors."""
        try:
            tensors = list(self.state.tensors())
        except UnsavableError as error:
            rank_log.warning(
                "The optimizer %s keeps a value of the type %s, so checkpoints leave its state out, and it starts anew "
                "at a resume. Keep only tensors, numbers, strings, and lists, tuples and dicts of those",
                *(self.name, error),
            )
            return []
        return [(Box.whole(name, tuple(tensor.shape)), tensor) for name, tensor in tensors]
