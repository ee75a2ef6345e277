"""The one causal language model: this rank's chunks of it, up to the last hidden states."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stillhouse.core.device import HostLink
from stillhouse.core.model.attention import PATHS, Pack, choose_path
from stillhouse.core.model.blocks import Context, Layer, Norm, rotation_table
from stillhouse.core.model.cache import States
from stillhouse.core.model.layout import kv_replica_ranks, share_vocab, split_layers
from stillhouse.core.model.offload import Offloader
from stillhouse.core.model.recompute import Stash
from stillhouse.core.model.spec import ModelSpec
from stillhouse.kernels.vocabulary import VocabShard
from stillhouse.parallel.boxes import Box, Shape
from stillhouse.parallel.builder import Builder
from stillhouse.parallel.collectives import leave_shards
from stillhouse.parallel.layers import look_up
from stillhouse.parallel.mesh import Group, Mesh
from stillhouse.parallel.weight import Weight


@dataclass
class Chunk:
    """Consecutive layers. The first chunk also embeds, and the last one ends with the final norm."""

    layers: list[Layer] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)


class Transformer:
    """Made without storage: `allocate`, or the optimizer's buffers, give the weights theirs.

    `scored_rows` is how many vocabulary rows the head scores; a student and its teacher use the
    rows that both have. `stages` lists the layers of every chunk, on all ranks.
    """

    def __init__(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        dtype: torch.dtype,
        *,
        is_trainable: Callable[[str], bool] = lambda name: False,
        stages: list[range] | None = None,
        scored_rows: int | None = None,
        recompute: Collection[str] = (),
        offload: bool = False,
    ) -> None:
        self.spec, self.mesh, self.dtype, self.recompute = spec, mesh, dtype, recompute
        self.stages = stages or split_layers(spec, mesh.pp.size)
        self.last_chunk = len(self.stages) - 1
        self.scored_rows = scored_rows or spec.vocab
        self.attention_path = choose_path(spec, mesh.device, dtype)
        self.link = HostLink(mesh.device) if offload else None
        self.embedding_scale = float(torch.tensor(spec.embedding_scale, dtype=dtype))  # rounded, as Gemma was trained
        self.frequencies = torch.tensor(spec.rope.frequencies if spec.rope else (), device=mesh.device)

        build = Builder(mesh, is_trainable, spec.names.input_major, spec.adapters)
        kv_ranks = kv_replica_ranks(spec, mesh.tp.size)
        kv_replicas = mesh.split_tp(kv_ranks) if kv_ranks else Group()
        self.weights, self.projections = build.weights, build.projections
        self.chunks = {index: Chunk() for index in range(mesh.pp.index, len(self.stages), mesh.pp.size)}
        for index, chunk in self.chunks.items():
            known = len(self.weights)
            if index == 0:
                self.embedding = self._vocab_weight(build, spec.embedding_name)
                if spec.names.positions:
                    shape = spec.max_positions, spec.hidden
                    self.positions = build.replicated(f"{spec.names.positions}.weight", shape)
            chunk.layers = [Layer(build, spec, layer, kv_replicas) for layer in self.stages[index]]
            if index == self.last_chunk:
                self.final_norm = Norm(build, spec, spec.names.final_norm)
                holds_embedding = spec.tied and 0 in self.chunks
                self.head = self.embedding if holds_embedding else self._vocab_weight(build, spec.head_name)
            chunk.weights = self.weights[known:]
        self.lowest_trained_chunk = self._lowest_trained_chunk(is_trainable)

    def _vocab_weight(self, build: Builder, name: str) -> Weight:
        spec, rows = self.spec, share_vocab(self.spec.vocab, self.scored_rows, self.mesh.tp)
        box = Box(name, (spec.vocab, spec.hidden), (rows.start, 0), (len(rows), spec.hidden), (0, 0))
        replicas = self.mesh.pipeline_ends if spec.tied else Group()
        return build.add(box.size, [box], replicas=replicas, partial_grad=True, reused=spec.tied)

    def _lowest_trained_chunk(self, is_trainable: Callable[[str], bool]) -> int:
        """Worked out from names alone, so that every stage agrees on where backward stops."""
        if len(self.stages) == 1:
            return 0 if any(weight.trainable for weight in self.weights) else 1
        whole = Transformer(self.spec, Mesh(), self.dtype, is_trainable=is_trainable)
        names = (box.name for weight in whole.weights if weight.trainable for box in weight.boxes)
        lowest, prefix = next(names, None), f"{self.spec.names.layers}."
        if lowest is None:
            return len(self.stages)
        if lowest.startswith(prefix):
            layer = int(lowest.removeprefix(prefix).split(".")[0])
            return next(index for index, layers in enumerate(self.stages) if layer in layers)
        return 0 if lowest in (self.spec.embedding_name, f"{self.spec.names.positions}.weight") else self.last_chunk

    def allocate(self) -> None:
        """Gives storage to the weights that have none yet."""
        for weight in self.weights:
            if not hasattr(weight, "data"):
                weight.data = torch.empty(weight.shape, dtype=self.dtype, device=self.mesh.device)

    def vocab(self) -> VocabShard:
        """This rank's scored rows of the output head."""
        rows = self.mesh.tp.share(self.scored_rows)
        weight = self.head.read()[: len(rows)]
        return VocabShard(weight, rows.start, self.scored_rows, self.mesh.tp.handle, self.spec.logit_softcap)

    def stream_buffer(self, tokens: int) -> Tensor:
        """Room for this rank's part of the residual stream."""
        rows = tokens // self.mesh.tp.size if self.mesh.sequence_parallel else tokens
        return torch.empty(rows, self.spec.hidden, dtype=self.dtype, device=self.mesh.device)

    def empty_states(self, slots: int, length: int, device: torch.device) -> States:
        """The sampler's cache for this rank's layers."""
        like = torch.empty(0, dtype=self.dtype, device=device)
        mixers = (layer.attention for chunk in self.chunks.values() for layer in chunk.layers)
        return {mixer.layer: mixer.empty_state(like, slots, length) for mixer in mixers}

    def _embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        spec, mesh = self.spec, self.mesh
        x = leave_shards(look_up(self.embedding, ids, spec.padding_id), mesh)
        if spec.embedding_scale != 1:
            x = x * self.embedding_scale
        if spec.names.positions:
            own = positions.chunk(mesh.tp.size)[mesh.tp.index] if mesh.sequence_parallel else positions
            x = x + look_up(self.positions, own)
        return x

    def forward(self, index: int, x: Tensor, pack: Pack) -> Tensor:
        """Runs chunk `index` on token ids, if it is the first, or else on the residual stream."""
        chunk, rope = self.chunks[index], self.spec.rope
        if index == 0:
            x = self._embed(x, pack.positions)
        rotation = None if rope is None else rotation_table(rope, self.frequencies, pack.positions, self.dtype)
        offloader = None
        if self.link is not None:
            tables = [pack.positions, pack.cumulative] + ([] if rotation is None else [rotation])
            offloader = Offloader(self.link, [*tables, *(weight.data for weight in chunk.weights)])
        stash = Stash(self.recompute, offloader)
        context = Context(pack, rotation, PATHS[self.attention_path], stash)
        for layer in chunk.layers:
            with stash.layer():
                x = stash.run("layer", lambda x, layer=layer: layer(x, context), x)  # type: ignore[misc]
        if index == self.last_chunk:
            x = self.final_norm(x)
        if offloader is not None:
            offloader.finish()
        return x


def weight_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Every stored tensor of the whole model, in order of use."""
    weights = Transformer(spec, Mesh(), torch.float32).weights
    return {box.name: box.global_shape for weight in weights for box in weight.boxes}


def projection_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """The outputs and inputs of each module that can take an adapter."""
    return Transformer(spec, Mesh(), torch.float32).projections
