"""Images in samples: read with the model's own processor, and given their tokens."""

import hashlib
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.data.rows import NO_TARGET, RowError, Tokens
from stillhouse.core.errors import UserError, first_line, import_extra
from stillhouse.core.model.pack import Image
from stillhouse.core.model.spec import Vision

MAX_PIXELS = 2**26
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class ImageReader:
    vision: Vision
    folder: Path  # the model's

    @cached_property
    def settings(self) -> bytes:
        return b"".join(path.read_bytes() for name in PROCESSOR_FILES[:2] if (path := self.folder / name).is_file())

    @cached_property
    def _processor(self) -> Any:
        import_extra("PIL", "pillow", "Reading images")
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        if not self.settings:
            raise UserError(
                f"The data has images, but {self.folder} has no {PROCESSOR_FILES[0]}. Copy the model's there"
            )
        processor = Qwen2VLImageProcessorPil.from_pretrained(self.folder)
        own = processor.temporal_patch_size, processor.patch_size, processor.merge_size
        if own != (*self.vision.patch_shape[1:3], self.vision.merge):
            raise UserError(
                f"The image processor in {self.folder} cuts other patches than the model's config.json says"
            )
        return processor

    def _read(self, path: Path) -> tuple[Image, np.ndarray]:
        processor = self._processor
        from PIL import Image as Pillow
        from PIL import ImageOps

        try:
            content = path.read_bytes()
            with warnings.catch_warnings(action="ignore"), Pillow.open(io.BytesIO(content)) as opened:
                if opened.width * opened.height > MAX_PIXELS:  # known from the header, before any decoding
                    raise Pillow.DecompressionBombError
                made = processor(ImageOps.exif_transpose(opened), return_tensors="np")
        except Pillow.DecompressionBombError:
            raise RowError(f"the image {path} has more than the limit of {MAX_PIXELS:,} pixels") from None
        except Exception as error:  # each of Pillow's decoders has its own
            reason = "it is not an image" if isinstance(error, Pillow.UnidentifiedImageError) else first_line(error)
            raise RowError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or reason}") from None
        height, width = (int(side) // self.vision.merge for side in made["image_grid_thw"][0][1:])
        # What is scored depends on the normalization too; the grid stands for the resizing.
        recipe = height, width, list(processor.image_mean), list(processor.image_std), int(processor.resample)
        digest = hashlib.sha256(content + repr(recipe).encode()).hexdigest()[:32]
        return Image(str(path), digest, height, width), made["pixel_values"]

    def inspect(self, name: str, folder: Path) -> Image:
        """A relative path starts from the data file's folder or, failing that, from the working directory."""
        path = folder / Path(name).expanduser()
        return self._read((Path(name) if not path.exists() and Path(name).exists() else path).absolute())[0]

    def pixels(self, image: Image) -> Tensor:
        try:
            found, pixels = self._read(Path(image.path))
        except RowError as error:
            raise UserError(f"{error}. It was whole when the run began") from None
        if found.digest != image.digest:
            raise UserError(f"The image {image.path} has changed since the run began")
        return torch.from_numpy(pixels)


def place_images(tokens: Tokens, images: Sequence[Image], image_token: int) -> tuple[Tokens, list[Image]]:
    """Widens each image's one placeholder to its tokens. Rows of ids may have done that already."""
    places, sizes = [index for index, token in enumerate(tokens.ids) if token == image_token], [i.stop for i in images]
    widths = [1] * len(images) if len(places) == len(images) else sizes
    ids, labels, placed, used = list[int](), list[int](), [], 0
    fault = RowError(f"the row has {len(images)} images, but {len(places)} image placeholders. They must match")
    if len(places) != sum(widths):
        raise fault
    for image, width, size in zip(images, widths, sizes, strict=True):
        own, places = places[:width], places[width:]
        if own[-1] - own[0] + 1 != width:
            raise fault
        ids, labels, used = ids + tokens.ids[used : own[0]], labels + tokens.labels[used : own[0]], own[-1] + 1
        placed.append(replace(image, start=len(ids)))
        ids, labels = ids + [image_token] * size, labels + [NO_TARGET] * size
    return Tokens(ids + tokens.ids[used:], labels + tokens.labels[used:]), placed


def outside_images(point: int, images: Sequence[Image]) -> int:
    """The nearest place at or before `point` where tokens can be cut."""
    return next((image.start for image in images if image.start < point <= image.stop), point)
