"""The one causal language model: this rank's chunks of it, up to the last hidden states."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stillhouse.core.model.attention.kv_views import States
from stillhouse.core.model.attention.paths import PATHS, choose_path
from stillhouse.core.model.attention.rope import RopeTables
from stillhouse.core.model.batch import ForwardContext, Pack
from stillhouse.core.model.blocks.embeddings import EmbeddingAdapter, HeadAdapter, LayerEmbedding
from stillhouse.core.model.blocks.norm import Norm
from stillhouse.core.model.blocks.token_rows import TokenRows
from stillhouse.core.model.blocks.vision import VisionEncoder, split_deep_stack
from stillhouse.core.model.layer import Layer, run_layers
from stillhouse.core.model.layout import kv_replica_groups, share_vocab, split_layers
from stillhouse.core.model.memory.offload import Offloader
from stillhouse.core.model.memory.quantize import describe_packing, is_quantizable
from stillhouse.core.model.memory.recompute import BRANCHES, SavedTensors
from stillhouse.core.model.skip_connections import StageBoundary
from stillhouse.core.model.spec import AttentionSpec, ModelSpec
from stillhouse.core.utils.device import OffloadStream, trim_heap
from stillhouse.core.utils.logging import log
from stillhouse.kernels.head.vocabulary import VocabShard
from stillhouse.kernels.int4 import grid_torch
from stillhouse.kernels.layer.ops import select_kernels
from stillhouse.kernels.matmul import linear, prepack
from stillhouse.parallel.boxes import Box, Shape
from stillhouse.parallel.builder import WeightBuilder
from stillhouse.parallel.collectives import leave_tensor_parallel_region
from stillhouse.parallel.dropout import WHOLE_PACK, TokenShare, stream_site
from stillhouse.parallel.groups import Group
from stillhouse.parallel.layers import vocab_parallel_embedding
from stillhouse.parallel.mesh import Mesh
from stillhouse.parallel.weight import Weight
from stillhouse.parallel.zero.stage3 import ShardedWeights


@dataclass(frozen=True)
class Chunk:
    """Holds consecutive layers that a pipeline runs in one go. The first also embeds, and the last has the head."""

    layers: list[Layer]
    weights: list[Weight]
    rope_tables: RopeTables


def _faster_paths(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, wanted: str, common: str
) -> dict[int, str]:
    """Returns, by layer, a faster attention path than `common` for the layers with smaller heads than the largest."""
    by_head_dim: dict[int, list[int]] = {}
    for index, layer in enumerate(spec.layer_specs):
        if isinstance(layer.mixer, AttentionSpec):
            by_head_dim.setdefault(layer.mixer.head_dim, []).append(index)
    paths: dict[int, str] = {}
    for head_dim in sorted(by_head_dim)[:-1]:
        layers = by_head_dim[head_dim]
        alone = replace(spec, layer_specs=tuple(spec.layer_specs[index] for index in layers))
        if (path := choose_path(alone, device, dtype, wanted)) != common:
            paths |= dict.fromkeys(layers, path)
    return paths


class Transformer:
    """Runs this rank's part of a model. Its weights have no storage until they are loaded, or an optimizer has them.

    Pipeline stage s holds chunks s, s + pp, s + 2 pp and so on. So the embedding exists only on the first stage, and
    the final norm and the head only on the last. Tensor-parallel ranks hold different vocabulary rows of the embedding
    and the head.

    Args:
        spec: The architecture.
        mesh: The ranks that the model is split over.
        dtype: The dtype of the weights and the activations.
        is_trainable: Says by a tensor's name whether it gets a gradient.
        chunk_layers: The layers of every chunk, on all ranks. By default each stage has one balanced chunk.
        scored_rows: How many vocabulary rows the head scores. A student and its teacher use the rows that both have.
        recompute: The parts whose activations are made again in backward.
        offload: Whether the other activations wait on the host. `offload_vision` does that for the vision encoder.
        dispatch: How tokens reach their experts: `alltoall` or `allgather`.
        backend: Picks the kernels of norms, rope and gates.
        quantized: Whether the frozen projections are stored in NF4.
        rounded: Whether the projections lie on the four-bit grid, where its blocks divide their inputs.
        attention: A key of `PATHS`, or `auto`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        mesh: Mesh,
        dtype: torch.dtype,
        *,
        is_trainable: Callable[[str], bool] = lambda name: False,
        chunk_layers: list[range] | None = None,
        scored_rows: int | None = None,
        recompute: Collection[str] = (),
        offload: bool = False,
        offload_vision: bool = False,
        dispatch: str = "alltoall",
        backend: str = "auto",
        quantized: bool = False,
        rounded: bool = False,
        attention: str = "auto",
    ) -> None:
        self.spec = spec
        self.mesh = mesh
        self.dtype = dtype
        self.recompute = recompute
        self.quantized = quantized
        self.rounded = rounded
        self.chunk_layers = chunk_layers or split_layers(spec, mesh.pp.size)
        self.last_chunk = len(self.chunk_layers) - 1
        self.boundaries = [StageBoundary(spec, mesh, layers.start) for layers in self.chunk_layers]  # into each chunk
        self.scored_rows = scored_rows or spec.vocab
        self.attention_path = choose_path(spec, mesh.device, dtype, attention)
        self.faster_paths = _faster_paths(spec, mesh.device, dtype, attention, self.attention_path)  # by layer
        self.kernels = select_kernels(backend, mesh.device)
        self.offload_stream = OffloadStream(mesh.device) if offload else None
        self.vision_offload_stream = OffloadStream(mesh.device) if offload_vision else None
        # Rounded to the dtype, as it was when the models that scale their embeddings were trained.
        self.embedding_scale = float(torch.tensor(spec.embedding_scale, dtype=dtype))

        build = WeightBuilder(
            mesh,
            is_trainable,
            input_major=spec.names.input_major,
            adapters=spec.adapters,
            peft_name=spec.names.module_name,
            replaced=spec.replaced,
        )
        self.weights = build.weights  # this rank's, in order of use
        self.units = build.units
        self.sharded: ShardedWeights | None = None  # set by `shard_weights`
        self.projections = build.projections
        kv_replicas = kv_replica_groups(spec, mesh)
        self._shares_token_rows = spec.head_rows_module == spec.names.embedding
        self._token_row_replicas = mesh.tp_of_pipeline_ends() if self._shares_token_rows else mesh.tp
        self.chunks: dict[int, Chunk] = {}  # this rank's, by their index among all
        for index in range(mesh.pp.index, len(self.chunk_layers), mesh.pp.size):
            first_weight = len(self.weights)
            if index == 0:
                self._build_embedding(build, attention)
            layers = [Layer(build, spec, layer, kv_replicas, dispatch) for layer in self.chunk_layers[index]]
            if index == self.last_chunk:
                self._build_head(build)
            rope_tables = RopeTables([spec.layer_specs[layer] for layer in self.chunk_layers[index]], mesh.device)
            self.chunks[index] = Chunk(layers, self.weights[first_weight:], rope_tables)
        for weight in self.weights:
            weight.is_rounded = rounded and weight.quantizable and weight.whole_inputs % grid_torch.BLOCK == 0
        self.lowest_trained_chunk = self._lowest_trained_chunk(is_trainable)

    def _build_embedding(self, build: WeightBuilder, attention: str) -> None:
        spec = self.spec
        self.vision = VisionEncoder(build, spec.vision, spec.hidden, self.dtype, attention) if spec.vision else None
        self.embedding_unit = build.start_unit(is_read_in_backward=False)
        self.embedding = self._build_vocab_weight(build, spec.embedding_name)
        adapter = spec.adapter_on(spec.names.embedding)
        self.embedding_adapter = EmbeddingAdapter(build, spec, adapter) if adapter else None
        self.embedding_rows = self._build_token_rows(build, spec.names.embedding)
        if spec.names.positions:
            shape = (spec.max_positions, spec.hidden)
            self.position_embedding = build.replicated(f"{spec.names.positions}.weight", shape)
        self.layer_embedding = None
        if spec.layer_embedding is not None:
            self.layer_embedding = LayerEmbedding(build, spec.layer_embedding, spec, self.dtype)

    def _build_head(self, build: WeightBuilder) -> None:
        spec = self.spec
        self.head_unit = build.start_unit()
        self.final_norm = Norm(build, spec.final_norm, spec.names.final_norm, spec.hidden)
        if spec.tied and self.mesh.pp.index == 0:
            self.head = self.embedding
            self.head_unit.borrowed.append(self.head)
        else:
            self.head = self._build_vocab_weight(build, spec.head_name)
        if self._shares_token_rows and self.mesh.pp.index == 0:
            self.head_rows = self.embedding_rows
            assert self.head_rows is not None
            self.head_unit.borrowed.append(self.head_rows.weight)
        else:
            self.head_rows = self._build_token_rows(build, spec.head_rows_module)
        adapter = spec.adapter_on(spec.names.head)
        self.head_adapter = HeadAdapter(build, spec, adapter, self._local_vocab_rows()) if adapter else None

    def _build_token_rows(self, build: WeightBuilder, module: str | None) -> TokenRows | None:
        if module is None or module not in self.spec.token_rows:
            return None
        return TokenRows(build, self.spec, module, self.spec.hidden, self._token_row_replicas)

    def _local_vocab_rows(self) -> range:
        return share_vocab(self.spec.vocab, self.scored_rows, self.mesh.tp)

    def _build_vocab_weight(self, build: WeightBuilder, name: str) -> Weight:
        spec = self.spec
        rows = self._local_vocab_rows()
        box = Box(name, (spec.vocab, spec.hidden), (rows.start, 0), (len(rows), spec.hidden), (0, 0))
        # The first and the last stage each hold a copy of a tied weight, and each sees a part of its gradient.
        replicas = self.mesh.pipeline_ends if spec.tied else Group()
        return build.add(box.size, [box], replicas=replicas, partial_grad=True, reused=spec.tied)

    def _lowest_trained_chunk(self, is_trainable: Callable[[str], bool]) -> int:
        """Returns the chunk where backward stops. It follows from names alone, so that every stage agrees on it."""
        whole = self
        if self.mesh.pp.size > 1:
            whole = Transformer(
                self.spec, Mesh(), self.dtype, is_trainable=is_trainable, chunk_layers=self.chunk_layers
            )
        for index, chunk in whole.chunks.items():
            if any(weight.trainable for weight in chunk.weights):
                return index
        return len(self.chunk_layers)

    def forward(self, index: int, x: Tensor, pack: Pack) -> Tensor:
        """Runs chunk `index`. The first chunk takes token ids, `[tokens]`, and any other the result of the one before.

        The result is the residual stream, `[tokens, hidden]`, with further columns for any skip tensors. The last chunk
        returns the head's input, for the pack's `outputs` if it has those. Under sequence parallelism, each
        tensor-parallel rank has only its share of the tokens. Under context parallelism, `tokens` are the pack's
        `local_rows`, here and in every layer.
        """
        chunk = self.chunks[index]
        rope_tables = chunk.rope_tables(pack)
        if pack.cp.size > 1:
            rope_tables = {rope: pack.local(table).clone() for rope, table in rope_tables.items()}
            # Under sequence parallelism, the dropout masks are not one process's anyway.
            filler = 0 if self.mesh.sequence_parallel else pack.cp_filler
            pack = replace(pack, mode=replace(pack.mode, share=TokenShare(pack.cp.index, pack.cp.size, filler)))
        recompute = [*self.recompute, BRANCHES] if pack.has_prefixes else self.recompute
        context = ForwardContext(
            pack=pack,
            rope_tables=rope_tables,
            attend=PATHS[self.attention_path],
            saved_tensors=self._saved_tensors(recompute, self.offload_stream, [pack.positions, pack.cu_seqlens]),
            kernels=self.kernels,
        )
        faster = {layer: replace(context, attend=PATHS[path]) for layer, path in self.faster_paths.items()}
        contexts = [faster.get(layer.index, context) for layer in chunk.layers]
        if index == self.last_chunk and pack.outputs is not None:
            contexts[-1] = replace(contexts[-1], outputs=pack.outputs)
        skips: dict[str, Tensor] = {}
        # Passed on without a name, so that the embeddings can be freed after the first layer.
        x = run_layers(chunk.layers, contexts, self._enter(index, x, skips, context), skips)
        context.saved_tensors.finish()
        if index < self.last_chunk:
            return self.boundaries[index + 1].join(x, skips)
        self.head_unit.enter(x)
        x = self.final_norm(x, self.kernels)
        if self.spec.logit_scale != 1:  # the head is linear, so every kernel that reads it gets scaled logits
            x = x * self.spec.logit_scale
        added = [self.head_rows.head_features(x, self.head, pack.mode)] if self.head_rows else []
        added += [self.head_adapter.head_features(x, pack.mode)] if self.head_adapter else []
        return torch.cat([x, *added], 1) if added else x

    def _enter(self, index: int, chunk_input: Tensor, skips: dict[str, Tensor], context: ForwardContext) -> Tensor:
        """Returns the residual stream at the start of chunk `index`, and puts its skip tensors in `skips`."""
        if index > 0:
            x, received = self.boundaries[index].split(chunk_input)
            skips.update(received)
            return x
        x = self._embed(chunk_input, context.pack, skips)
        if self.layer_embedding is not None:
            skips.update(self.layer_embedding(chunk_input, x, context))
        return x

    def _saved_tensors(
        self, recompute: Collection[str], stream: OffloadStream | None, tables: list[Tensor]
    ) -> SavedTensors:
        if stream is None:
            return SavedTensors(recompute)
        resident = [*tables, *(weight.data for weight in self.weights if weight.shard is None)]
        return SavedTensors(recompute, Offloader(stream, resident))

    def _embed(self, ids: Tensor, pack: Pack, skips: dict[str, Tensor]) -> Tensor:
        spec = self.spec
        mesh = self.mesh
        images = self._encode_images(pack)
        self.embedding_unit.enter(*images or ())
        # Each tensor-parallel rank fills in the tokens and images that it holds. Leaving the region sums the ranks.
        x = vocab_parallel_embedding(self.embedding, ids, spec.padding_id)  # [tokens, hidden]
        if self.embedding_rows:
            x = self.embedding_rows.embed(x, ids, pack.mode)
        if self.embedding_adapter and pack.mode.adapters:
            x = x + self.embedding_adapter(ids)
        x = self._insert_images(x, pack, images)
        x = leave_tensor_parallel_region(x, mesh)
        x = split_deep_stack(spec, x, skips)
        if spec.embedding_scale != 1:
            x = x * self.embedding_scale
        if spec.names.positions:
            local_positions = pack.local(pack.positions)
            if mesh.sequence_parallel:
                local_positions = local_positions.chunk(mesh.tp.size)[mesh.tp.index]
            x = x + vocab_parallel_embedding(self.position_embedding, local_positions)
        return pack.mode.drop(x, spec.dropout.embedding, stream_site("embedding", mesh))

    def _encode_images(self, pack: Pack) -> tuple[Tensor, Tensor] | None:
        """Returns the features of this rank's images, if it has any, and the rows that they go to."""
        if self.vision is None or pack.images is None or not pack.images.local_images:
            return None
        recompute = ["layer"] if "visual" in self.recompute else []
        saved_tensors = self._saved_tensors(recompute, self.vision_offload_stream, [])
        if pack.cp.size == 1:
            return self.vision(pack, saved_tensors, self.kernels)
        # An image that lies on several context-parallel ranks is encoded by each, and each keeps its own rows.
        unsplit = replace(pack, mode=replace(pack.mode, share=WHOLE_PACK))
        features, rows = self.vision(unsplit, saved_tensors, self.kernels)
        own_rows = rows.clamp(0, len(pack.local_rows) - 1)
        return features.masked_fill((rows != own_rows)[:, None], 0), own_rows

    def _insert_images(self, x: Tensor, pack: Pack, images: tuple[Tensor, Tensor] | None) -> Tensor:
        """Clears the embeddings of all image tokens, and puts in the features of this rank's images."""
        if pack.images is not None:
            assert self.vision is not None
            x = self.vision.make_room(x, pack.images.covered)
        if images is not None:
            features, rows = images
            x = x.index_add(0, rows, features)
        trains_vision = self.vision is not None and self.vision.trainable and torch.is_grad_enabled()
        if trains_vision and not x.requires_grad:
            # A rank without images must still go through backward's collectives. The sum over the ranks works in
            # place, which autograd forbids on a leaf.
            x = x.requires_grad_().clone()
        return x

    def _added_head_columns(self) -> list[Tensor]:
        """Returns the head's columns for the features that an adapter adds, each `[local scored rows, features]`."""
        rows = self.mesh.tp.share(self.scored_rows)
        columns = [self.head_rows.head_columns(rows, self.dtype)] if self.head_rows else []
        return columns + ([self.head_adapter.up.read()[: len(rows)]] if self.head_adapter else [])

    def vocab(self) -> VocabShard:
        """Returns this rank's scored rows of the output head."""
        rows = self.mesh.tp.share(self.scored_rows)
        weight = self.head.read()[: len(rows)]
        if added := self._added_head_columns():
            weight = torch.cat([weight, *added], 1)
        return VocabShard(weight, rows.start, self.scored_rows, self.mesh.tp.handle, self.spec.logit_softcap)

    def local_logits(self, hidden: Tensor) -> Tensor:
        """Returns this rank's logits before any soft cap, `[rows, local scored rows]`, for a decode step.

        An adapter on the head gets a matmul of its own: for so few rows, joining it to the head would cost more.
        """
        local_rows = len(self.mesh.tp.share(self.scored_rows))
        head = self.head.read() if self.head.prepacked is None else self.head.prepacked
        logits = linear(hidden[:, : self.spec.hidden], head)[:, :local_rows]
        if added := self._added_head_columns():
            logits.addmm_(hidden[:, self.spec.hidden :], torch.cat(added, 1).T)
        return logits

    def _dense_matrices(self) -> dict[Weight, Tensor]:
        """Returns the head, and the projections that are neither experts nor quantized. Each is `[out, in]`."""
        matrices = {}
        for weight in self.weights:
            if weight.quantizable and not weight.is_expert and weight.unpack is None:
                matrices[weight] = weight.read().T if self.spec.names.input_major else weight.read()
        if self.last_chunk in self.chunks:
            matrices[self.head] = self.head.read()
        return matrices

    @contextmanager
    def prepacked(self, rows: int, room: float) -> Iterator[None]:
        """Gives the dense matrices copies that suit a CPU's decode steps of `rows` rows, if they fit in `room` bytes.

        The weights must not change meanwhile.
        """
        matrices = self._dense_matrices()
        try:
            if sum(matrix.nbytes for matrix in matrices.values()) <= room:
                for weight, matrix in matrices.items():
                    weight.prepacked = prepack(matrix, rows)
            yield
        finally:
            for weight in matrices:
                weight.prepacked = None

    def stream_buffer(self, tokens: int, chunk: int = 1) -> Tensor:
        """Returns an empty tensor for what `chunk` receives from the chunk before, or for the gradient of that."""
        rows = tokens // self.mesh.tp.size if self.mesh.sequence_parallel else tokens
        return torch.empty(rows, self.boundaries[chunk].width, dtype=self.dtype, device=self.mesh.device)

    def empty_states(self, slots: int, pages: int, device: torch.device) -> States:
        """Returns the sampler's KV cache and recurrent states, for this rank's layers."""
        like = torch.empty(0, dtype=self.dtype, device=device)
        # Layers that share keys and values have one cache on each stage that holds any of them.
        mixers = {layer.mixer.layer: layer.mixer for chunk in self.chunks.values() for layer in chunk.layers}
        return {layer: mixer.empty_state(like, slots, pages) for layer, mixer in mixers.items()}


def weight_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Returns the shape of every stored tensor of the whole model, by name and in order of use."""
    weights = Transformer(spec, Mesh(), torch.float32).weights
    return {box.name: box.global_shape for weight in weights for box in weight.boxes}


def zero_centered_names(spec: ModelSpec) -> set[str]:
    """Returns the weights of the norms that scale by 1 + their weight."""
    weights = Transformer(spec, Mesh(), torch.float32).weights
    return {weight.boxes[0].name for weight in weights if weight.is_zero_centered}


def quantizable_weights(spec: ModelSpec) -> dict[str, Weight]:
    """Returns the weight that holds each stored projection, in a whole model that is rounded to the four-bit grid."""
    weights = Transformer(spec, Mesh(), torch.float32, rounded=True).weights
    return {box.name: weight for weight in weights if weight.quantizable for box in weight.boxes}


def projection_shapes(spec: ModelSpec) -> dict[str, Shape]:
    """Returns `(outputs, inputs)` of each module in the layers that can take an adapter."""
    return Transformer(spec, Mesh(), torch.float32).projections


TRIMMED_ELEMENTS = 2**18  # a model with no weight this large leaves holes too small to be worth a system call


def shard_weights(model: Transformer, zero: int) -> None:
    """Puts a model under ZeRO-3, if `zero` is 3. The weights must have no storage yet."""
    mesh = model.mesh
    if zero < 3:
        return
    if mesh.dp_cp.size == 1:
        log.info("ZeRO-3 has nothing to shard, since this layout leaves the model one data-parallel rank")
        return
    for weight in model.weights:
        if model.quantized and is_quantizable(weight, model.spec):
            describe_packing(weight, model.dtype, model.spec.names.input_major)
    units = {
        index: [unit for unit in model.units if unit.weights and unit.weights[0] in chunk.weights]
        for index, chunk in model.chunks.items()
    }
    model.sharded = ShardedWeights(units, model.lowest_trained_chunk, mesh, model.dtype)
    # Activations settle in the hole that a freed bucket leaves in the heap, and the next bucket no longer fits there.
    # Over a pass, such holes would add up to the whole model.
    if mesh.device.type == "cpu" and any(weight.numel >= TRIMMED_ELEMENTS for weight in model.weights):
        model.sharded.after_free = trim_heap


def lockstep_group(model: Transformer) -> Group:
    """Returns the ranks of dp × cp that communicate in every layer, to gather weights or to dispatch tokens.

    They must all make the same passes, so one that runs out of samples makes empty ones.
    """
    if model.sharded is not None:
        return model.mesh.dp_cp
    return model.mesh.ep if model.spec.experts else Group()
