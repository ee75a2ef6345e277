"""The one causal language model: this rank's chunks of it, up to the last hidden states."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stillhouse.core.device import HostLink
from stillhouse.core.model.attention import PATHS
from stillhouse.core.model.attention_choice import choose_path
from stillhouse.core.model.blocks import Context, Norm, Rotary
from stillhouse.core.model.cache import States
from stillhouse.core.model.layer import Layer, run_layers, stream_site
from stillhouse.core.model.layout import kv_replica_ranks, share_vocab, split_layers
from stillhouse.core.model.offload import Offloader
from stillhouse.core.model.pack import Pack
from stillhouse.core.model.recompute import Stash
from stillhouse.core.model.spec import ModelSpec
from stillhouse.core.model.vision import VisionEncoder
from stillhouse.core.model.vocabulary_lora import EmbeddingAdapter, HeadAdapter
from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.kernels.layer.ops import select_kernels
from stillhouse.kernels.matmul import linear, prepack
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
    """Made without storage: loading, or the optimizer's buffers, give the weights theirs.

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
        offload_vision: bool = False,
        dispatch: str = "alltoall",
        backend: str = "auto",
        quantized: bool = False,
        attention: str = "auto",
    ) -> None:
        self.spec, self.mesh, self.dtype, self.recompute = spec, mesh, dtype, recompute
        self.stages = stages or split_layers(spec, mesh.pp.size)
        self.last_chunk = len(self.stages) - 1
        self.scored_rows = scored_rows or spec.vocab
        self.attention_path = choose_path(spec, mesh.device, dtype, attention)
        self.link = HostLink(mesh.device) if offload else None
        self.embedding_scale = float(torch.tensor(spec.embedding_scale, dtype=dtype))  # rounded, as Gemma was trained
        self.vision_link = HostLink(mesh.device) if offload_vision else None
        self.rotary = None if spec.rope is None else Rotary(spec.rope, mesh.device)
        self.kernels, self.quantized = select_kernels(backend, mesh.device), quantized

        build = Builder(
            mesh, is_trainable, spec.names.input_major, spec.adapters, spec.names.module_name, spec.replaced
        )
        kv_ranks = kv_replica_ranks(spec, mesh.tp.size)
        kv_replicas = mesh.split_tp(kv_ranks) if kv_ranks else Group()
        self.weights, self.projections = build.weights, build.projections
        self.chunks = {index: Chunk() for index in range(mesh.pp.index, len(self.stages), mesh.pp.size)}
        for index, chunk in self.chunks.items():
            known = len(self.weights)
            if index == 0:
                self.vision = VisionEncoder(build, spec.vision, spec.hidden, dtype, attention) if spec.vision else None
                self.embedding = self._vocab_weight(build, spec.embedding_name)
                lora = spec.adapter_on(spec.names.embedding)
                self.embedding_adapter = lora and EmbeddingAdapter(build, spec, lora)
                if spec.names.positions:
                    shape = spec.max_positions, spec.hidden
                    self.positions = build.replicated(f"{spec.names.positions}.weight", shape)
            chunk.layers = [Layer(build, spec, layer, kv_replicas, dispatch) for layer in self.stages[index]]
            if index == self.last_chunk:
                self.final_norm = Norm(build, spec, spec.names.final_norm)
                holds_embedding = spec.tied and 0 in self.chunks
                self.head = self.embedding if holds_embedding else self._vocab_weight(build, spec.head_name)
                lora, rows = spec.adapter_on(spec.names.head), share_vocab(spec.vocab, self.scored_rows, mesh.tp)
                self.head_adapter = lora and HeadAdapter(build, spec, lora, rows)
            chunk.weights = self.weights[known:]
        self.lowest_trained_chunk = self._lowest_trained_chunk(is_trainable)

    def _vocab_weight(self, build: Builder, name: str) -> Weight:
        spec, rows = self.spec, share_vocab(self.spec.vocab, self.scored_rows, self.mesh.tp)
        box = Box(name, (spec.vocab, spec.hidden), (rows.start, 0), (len(rows), spec.hidden), (0, 0))
        replicas = self.mesh.pipeline_ends if spec.tied else Group()
        return build.add(box.size, [box], replicas=replicas, partial_grad=True, reused=spec.tied)

    def _lowest_trained_chunk(self, is_trainable: Callable[[str], bool]) -> int:
        """Worked out from names alone, so that every stage agrees on where backward stops."""
        whole = self
        if self.mesh.pp.size > 1:
            whole = Transformer(self.spec, Mesh(), self.dtype, is_trainable=is_trainable, stages=self.stages)
        trained = (index for index, chunk in whole.chunks.items() if any(weight.trainable for weight in chunk.weights))
        return next(trained, len(self.stages))

    def vocab(self) -> VocabShard:
        """This rank's scored rows of the output head."""
        rows = self.mesh.tp.share(self.scored_rows)
        weight = self.head.read()[: len(rows)]
        if self.head_adapter:
            weight = torch.cat([weight, self.head_adapter.up.read()[: len(rows)]], 1)
        return VocabShard(weight, rows.start, self.scored_rows, self.mesh.tp.handle, self.spec.logit_softcap)

    def local_logits(self, hidden: Tensor) -> Tensor:
        """This rank's raw logits, for a decode step's few rows. Joining an adapter to the head would cost more."""
        rows = len(self.mesh.tp.share(self.scored_rows))
        head = self.head.read() if self.head.prepacked is None else self.head.prepacked
        logits = linear(hidden[:, : self.spec.hidden], head)[:, :rows]
        if self.head_adapter:
            logits.addmm_(hidden[:, self.spec.hidden :], self.head_adapter.up.read()[:rows].T)
        return logits

    @contextmanager
    def prepacked(self, rows: int, room: float) -> Iterator[None]:
        """Meanwhile the dense matrices, which must not change, have copies that suit a CPU's decode steps.

        Only if those fit in `room` bytes.
        """
        layers = [w for w in self.weights if w.quantizable and not w.is_expert and w.unpack is None]
        matrices = {weight: weight.read().T if self.spec.names.input_major else weight.read() for weight in layers}
        if self.last_chunk in self.chunks:
            matrices[self.head] = self.head.read()
        try:
            if sum(matrix.nbytes for matrix in matrices.values()) <= room:
                for weight, matrix in matrices.items():
                    weight.prepacked = prepack(matrix, rows)
            yield
        finally:
            for weight in matrices:
                weight.prepacked = None

    def stream_buffer(self, tokens: int) -> Tensor:
        """Room for this rank's part of the residual stream."""
        rows = tokens // self.mesh.tp.size if self.mesh.sequence_parallel else tokens
        return torch.empty(rows, self.spec.hidden, dtype=self.dtype, device=self.mesh.device)

    def empty_states(self, slots: int, pages: int, device: torch.device) -> States:
        """The sampler's cache for this rank's layers."""
        like = torch.empty(0, dtype=self.dtype, device=device)
        mixers = (layer.mixer for chunk in self.chunks.values() for layer in chunk.layers)
        return {mixer.layer: mixer.empty_state(like, slots, pages) for mixer in mixers}

    def _stash(self, recompute: Collection[str], link: HostLink | None, tables: list[Tensor]) -> Stash:
        return Stash(recompute, Offloader(link, [*tables, *(weight.data for weight in self.weights)]) if link else None)

    def _embed(self, ids: Tensor, pack: Pack) -> Tensor:
        spec, mesh, pictures = self.spec, self.mesh, pack.pictures
        x = look_up(self.embedding, ids, spec.padding_id)
        if self.embedding_adapter and pack.mode.adapters:
            x = x + self.embedding_adapter(ids)
        if pictures is not None:
            x = x.index_fill(0, pictures.covered, 0)
            if self.vision is not None and pictures.own:  # the sum below brings the ranks' images together
                stash = self._stash(["layer"] * ("visual" in self.recompute), self.vision_link, [])
                features, rows = self.vision(pack, stash, self.kernels)
                x = x.index_add(0, rows, features)
        if self.vision is not None and self.vision.trainable and torch.is_grad_enabled():
            x.requires_grad_()  # a rank without images must still go through backward's collectives
        x = leave_shards(x.clone() if x.is_leaf and x.requires_grad else x, mesh)
        if spec.embedding_scale != 1:
            x = x * self.embedding_scale
        if spec.names.positions:
            own = pack.positions.chunk(mesh.tp.size)[mesh.tp.index] if mesh.sequence_parallel else pack.positions
            x = x + look_up(self.positions, own)
        return pack.mode.drop(x, spec.dropout.embedding, stream_site("embedding", mesh))

    def forward(self, index: int, x: Tensor, pack: Pack) -> Tensor:
        """Runs chunk `index` on token ids, if it is the first, or else on the residual stream."""
        layers = self.chunks[index].layers
        stash = self._stash(self.recompute, self.link, [pack.positions, pack.cumulative])
        rotation = self.rotary(pack) if self.rotary else None
        context = Context(pack, rotation, PATHS[self.attention_path], stash, self.kernels)
        x = run_layers(layers, [context] * len(layers), self._embed(x, pack) if index == 0 else x)
        stash.finish()
        if index < self.last_chunk:
            return x
        x = self.final_norm(x, self.kernels)
        return self.head_adapter.widen(x, pack.mode) if self.head_adapter else x


def weight_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Every stored tensor of the whole model, in order of use."""
    weights = Transformer(spec, Mesh(), torch.float32).weights
    return {box.name: box.global_shape for weight in weights for box in weight.boxes}


def projection_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """The outputs and inputs of each module in the layers that can take an adapter."""
    return Transformer(spec, Mesh(), torch.float32).projections
