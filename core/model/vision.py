"""The vision encoder and its aligner. Each tensor-parallel rank holds both whole, and encodes its own images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.core.model.attention import PATHS
from stillhouse.core.model.attention_choice import choose_path
from stillhouse.core.model.batch import pack_documents, place
from stillhouse.core.model.blocks import Context, Norm, Rotary
from stillhouse.core.model.layer import Layer, run_layers
from stillhouse.core.model.pack import Image, Pack
from stillhouse.core.model.recompute import Stash
from stillhouse.core.model.spec import Vision
from stillhouse.kernels.layer.ops import Kernels
from stillhouse.parallel.builder import Builder, Part
from stillhouse.parallel.layers import ColumnLinear
from stillhouse.parallel.mesh import Group


def _by_window(images: Sequence[Image], vision: Vision) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The order that makes each window's tokens neighbours, each patch's row and column, and the windows' sizes."""
    windows, places, merge, before = [], [], vision.merge, 0
    for image in images:
        rows, columns = np.divmod(np.arange(image.height * image.width), image.width)
        windows.append(before + rows // vision.window * image.width + columns // vision.window)
        # The processor lays a token's patches side by side.
        places.append(
            np.stack([rows, columns])[:, :, None] * merge + np.stack(np.divmod(np.arange(merge**2), merge))[:, None]
        )
        before += len(rows)
    owners = np.concatenate(windows)
    order = np.argsort(owners, kind="stable")
    sizes = np.unique(owners, return_counts=True)[1] * merge**2
    return order, np.concatenate(places, 1)[:, order].reshape(2, -1), sizes.tolist()


class VisionEncoder:
    def __init__(self, outer: Builder, vision: Vision, outputs: int, dtype: torch.dtype, attention: str) -> None:
        build, tower, known = outer.unsplit(), vision.tower, len(outer.weights)
        assert tower.rope is not None
        self.vision, self.mesh, self.rotary = vision, build.mesh, Rotary(tower.rope, build.mesh.device)
        self.attention_path = choose_path(tower, build.mesh.device, dtype, attention)
        self.patches = build.replicated(
            f"{tower.names.body}.patch_embed.proj.weight", (tower.hidden, *vision.patch_shape)
        )
        self.layers = [Layer(build, tower, layer, Group(), "") for layer in range(tower.layers)]
        self.norm, width = Norm(build, tower, f"{vision.aligner}.ln_q"), tower.hidden * vision.merge**2
        self.aligner = [
            ColumnLinear(build, [Part(f"{vision.aligner}.mlp.{index}", size, range(size))], width, True)
            for index, size in ((0, width), (2, outputs))
        ]
        self.trainable = any(weight.trainable for weight in outer.weights[known:])

    def __call__(self, pack: Pack, stash: Stash, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """This rank's image tokens, and the rows of the pack that they go to."""
        assert pack.pictures is not None and pack.pictures.pixels is not None
        images, vision, mesh, group = pack.pictures.own, self.vision, self.mesh, self.vision.merge**2
        order, coordinates, windows = _by_window(images, vision)
        packs = (
            replace(pack_documents(lengths, mesh), causal=False, mode=pack.mode, coordinates=place(coordinates, mesh))
            for lengths in (windows, [image.height * image.width * group for image in images])
        )
        local, whole = (Context(own, self.rotary(own), PATHS[self.attention_path], stash, kernels) for own in packs)
        weight = self.patches.tracked().flatten(1)
        pixels = pack.pictures.pixels.to(weight.dtype).unflatten(0, (-1, group))[place(order, mesh)].flatten(0, 1)
        contexts = [whole if index in vision.global_layers else local for index in range(len(self.layers))]
        x = self.norm(run_layers(self.layers, contexts, F.linear(pixels, weight)), kernels).view(len(order), -1)
        stash.finish()
        rows = np.concatenate([np.arange(image.start, image.stop) for image in images])[order]
        return self.aligner[1](F.gelu(self.aligner[0](x, pack.mode)), pack.mode), place(rows, mesh)
