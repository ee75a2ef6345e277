"""The vision encoder and its aligners. Each tensor-parallel rank holds them whole, and encodes its own images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.attention.paths import PATHS, choose_path
from stillhouse.core.model.attention.rope import RopeTables
from stillhouse.core.model.batch import ForwardContext, Image, Pack, pack_documents, to_mesh_device
from stillhouse.core.model.blocks.norm import Norm
from stillhouse.core.model.layer import Layer, run_layers
from stillhouse.core.model.memory.recompute import SavedTensors
from stillhouse.core.model.skip_connections import deep_stack_features
from stillhouse.core.model.spec import AlignerSpec, ModelSpec, VisionSpec
from stillhouse.kernels.layer.ops import Kernels
from stillhouse.parallel.builder import WeightBuilder, WeightSlice
from stillhouse.parallel.dropout import ForwardMode
from stillhouse.parallel.layers import ColumnParallelLinear
from stillhouse.parallel.mesh import Mesh


class _Windows(NamedTuple):
    """Lays images out window by window, so that each window is a document of a pack, and so is each image."""

    token_order: np.ndarray  # [tokens]: for each place in that layout, the token's index in row-by-row order
    patch_coordinates: np.ndarray  # [2, patches]: each patch's row and column within its image, in that layout
    lengths: list[int]  # of each window, in patches


def _arrange_windows(images: Sequence[Image], vision: VisionSpec) -> _Windows:
    merge = vision.merge
    # The processor lays a token's patches side by side. This is each one's row and column within the token.
    within_token = np.stack(np.divmod(np.arange(merge**2), merge))  # [2, merge**2]
    window_ids = []
    coordinates = []
    tokens_before = 0
    for image in images:
        rows, columns = np.divmod(np.arange(image.height * image.width), image.width)
        window = vision.window or max(image.height, image.width)
        # The ids have gaps, but they sort by image, then by the window's row, then by its column.
        window_ids.append(tokens_before + rows // window * image.width + columns // window)
        coordinates.append(np.stack([rows, columns])[:, :, None] * merge + within_token[:, None])
        tokens_before += len(rows)
    window_of_token = np.concatenate(window_ids)
    token_order = np.argsort(window_of_token, kind="stable")
    _, tokens_per_window = np.unique(window_of_token, return_counts=True)
    patch_coordinates = np.concatenate(coordinates, 1)[:, token_order]  # [2, tokens, merge**2]
    return _Windows(token_order, patch_coordinates.reshape(2, -1), (tokens_per_window * merge**2).tolist())


def _stretched_positions(table: Tensor, fractions: np.ndarray, mesh: Mesh) -> Tensor:
    """Interpolates a square grid of learned positions, `[side * side, hidden]`, bilinearly to `[patches, hidden]`.

    `fractions` is `[2, patches]`: how far down and across its image each patch lies, from 0 to 1.
    """
    side = math.isqrt(len(table))
    on_grid = fractions * (side - 1)
    below = on_grid.astype(np.int64)
    rows, columns = np.stack([below, np.minimum(below + 1, side - 1)], 2)  # each [patches, 2]
    row_weights, column_weights = np.stack([below + 1 - on_grid, on_grid - below], 2)
    corners = (rows[:, :, None] * side + columns[:, None]).reshape(-1, 4)
    weights = (row_weights[:, :, None] * column_weights[:, None]).reshape(-1, 4)
    # In fp32, since a row's gradient is a sum over many patches.
    positions = F.embedding_bag(
        to_mesh_device(corners, mesh),
        table.float(),
        mode="sum",
        per_sample_weights=to_mesh_device(weights, mesh, torch.float32),
    )
    return positions.to(table.dtype)


def _patch_fractions(images: Sequence[Image], windows: _Windows, merge: int) -> np.ndarray:
    """Returns `[2, patches]`: each patch's row and column, as fractions of its image's last."""
    grids = np.array([(image.height, image.width) for image in images]) * merge  # [images, 2], in patches
    last = np.maximum(grids - 1, 1).repeat(grids.prod(1), axis=0)  # [patches, 2]
    return windows.patch_coordinates / last.T


def _whole_linear(build: WeightBuilder, module: str, inputs: int, outputs: int) -> ColumnParallelLinear:
    """Returns a linear layer with a bias, of which this rank computes all outputs."""
    return ColumnParallelLinear(build, [WeightSlice(module, outputs, range(outputs))], inputs, True)


class _Aligner:
    def __init__(self, build: WeightBuilder, spec: AlignerSpec, vision: VisionSpec, text_hidden: int) -> None:
        tower = vision.tower
        self.after_layer = spec.after_layer
        self.merged_width = tower.hidden * vision.merge**2
        self.norm_width = self.merged_width if spec.norm_is_wide else tower.hidden
        self.norm = Norm(build, tower.final_norm, spec.norm, self.norm_width)
        self.up = _whole_linear(build, spec.up, self.merged_width, self.merged_width)
        self.down = _whole_linear(build, spec.down, self.merged_width, text_hidden)

    def __call__(self, x: Tensor, mode: ForwardMode, kernels: Kernels) -> Tensor:
        """Maps `[patches, tower hidden]` to `[tokens, text hidden]`."""
        x = self.norm(x.view(-1, self.norm_width), kernels)
        x = x.view(-1, self.merged_width)  # a token's patches side by side
        return self.down(F.gelu(self.up(x, mode)), mode)


class VisionEncoder:
    """Turns pixels into embeddings of the language model, which has `text_hidden` features."""

    def __init__(
        self, text_build: WeightBuilder, vision: VisionSpec, text_hidden: int, dtype: torch.dtype, attention: str
    ) -> None:
        build = text_build.unsplit()
        first_weight = len(build.weights)
        first_unit = len(build.units)
        tower = vision.tower
        self.vision = vision
        self.mesh = build.mesh
        self.rope_tables = RopeTables(tower.layer_specs, build.mesh.device)
        self.attention_path = choose_path(tower, build.mesh.device, dtype, attention)

        self.patch_unit = build.start_unit(is_read_in_backward=False)
        self.patch_embedding = build.replicated(tower.embedding_name, (tower.hidden, *vision.patch_shape))
        self.patch_bias = None
        if vision.patch_bias:
            self.patch_bias = build.replicated(f"{tower.names.embedding}.bias", (tower.hidden,))
        self.position_grid = None
        if tower.names.positions:
            shape = (tower.max_positions, tower.hidden)
            self.position_grid = build.replicated(f"{tower.names.positions}.weight", shape)
        self.layers = [Layer(build, tower, index, kv_replicas={}, dispatch="") for index in range(tower.layers)]
        # All aligners run after the last layer, so that backward meets the units in the reverse of their order.
        self.aligner_unit = build.start_unit()
        self.aligners = [_Aligner(build, aligner, vision, text_hidden) for aligner in vision.aligners]
        self.trainable = any(weight.trainable for weight in build.weights[first_weight:])
        self.units = build.units[first_unit:]

    def __call__(self, pack: Pack, saved_tensors: SavedTensors, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """Returns this rank's image tokens, `[tokens, aligners * text hidden]`, and their rows in the pack."""
        assert pack.images is not None and pack.images.pixels is not None
        images = pack.images.local_images
        patches_per_token = self.vision.merge**2
        windows = _arrange_windows(images, self.vision)

        def attending_within(lengths: list[int]) -> ForwardContext:
            coordinates = to_mesh_device(windows.patch_coordinates, self.mesh)
            patches = replace(pack_documents(lengths, self.mesh), causal=False, mode=pack.mode, coordinates=coordinates)
            return ForwardContext(
                pack=patches,
                rope_tables=self.rope_tables(patches),
                attend=PATHS[self.attention_path],
                saved_tensors=saved_tensors,
                kernels=kernels,
            )

        by_window = attending_within(windows.lengths)
        by_image = attending_within([image.height * image.width * patches_per_token for image in images])
        contexts = [by_image if index in self.vision.global_layers else by_window for index in range(len(self.layers))]

        x = self._embed_patches(pack.images.pixels, images, windows)  # [patches, tower hidden]
        outputs = {}  # by layer, where an aligner reads it
        first = 0
        for last in sorted({aligner.after_layer for aligner in self.aligners}):
            x = run_layers(self.layers[first : last + 1], contexts[first : last + 1], x)
            outputs[last] = x
            first = last + 1
        self.aligner_unit.enter(x)
        features = [aligner(outputs[aligner.after_layer], pack.mode, kernels) for aligner in self.aligners]
        saved_tensors.finish()

        pack_rows = np.concatenate([np.arange(image.start, image.stop) for image in images])
        return torch.cat(features, 1), to_mesh_device(pack_rows[windows.token_order], self.mesh)

    def _embed_patches(self, pixels: Tensor, images: Sequence[Image], windows: _Windows) -> Tensor:
        merge = self.vision.merge
        self.patch_unit.enter()
        weight = self.patch_embedding.tracked().flatten(1)  # [tower hidden, values of a patch]
        pixels = pixels.to(weight.dtype).unflatten(0, (-1, merge**2))
        pixels = pixels[to_mesh_device(windows.token_order, self.mesh)].flatten(0, 1)  # [patches, values of a patch]
        x = F.linear(pixels, weight, None if self.patch_bias is None else self.patch_bias.tracked())
        if self.position_grid is None:
            return x
        fractions = _patch_fractions(images, windows, merge)
        return x + _stretched_positions(self.position_grid.tracked(), fractions, self.mesh)

    def make_room(self, embedded: Tensor, covered: Tensor) -> Tensor:
        """Returns `embedded` with zeros in the `covered` rows, and with further columns of zeros for DeepStack.

        So one collective sums all of the ranks' features, and a rank without images has no other to miss in backward.
        """
        cleared = embedded.index_fill(0, covered, 0)
        return F.pad(cleared, (0, len(self.vision.deep_stack) * embedded.shape[1]))


def split_deep_stack(spec: ModelSpec, embedded: Tensor, skips: dict[str, Tensor]) -> Tensor:
    """Returns the embeddings, `[local tokens, hidden]`, and moves the columns of `make_room` into `skips`."""
    if spec.vision is None or not spec.vision.deep_stack:
        return embedded
    x, *levels = (part.contiguous() for part in embedded.split(spec.hidden, 1))
    if not levels:  # the pack has no image
        levels = [torch.zeros_like(x)] * len(spec.vision.deep_stack)
    skips.update({deep_stack_features(level): features for level, features in enumerate(levels)})
    return x
