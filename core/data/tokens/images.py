"""Reads the images of samples with the model's own processor, and gives each its tokens."""

import hashlib
import io
import pkgutil
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.core.data.rows.types import (
    IMAGE_PART,
    NO_TARGET,
    Conversation,
    NamedRow,
    Row,
    RowError,
    Tokens,
    count_image_parts,
    is_nan,
    json_if_text,
)
from stillhouse.core.model.batch import Image
from stillhouse.core.model.spec import VisionSpec
from stillhouse.core.utils.errors import UserError, first_line, import_extra

MAX_PIXELS = 2**26
NO_VISION = "the row has images, but this model is trained on text alone"
IMAGE_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
PROCESSOR_FILES = (*IMAGE_PROCESSOR_FILES, "video_preprocessor_config.json")


@dataclass(frozen=True)
class ImageReader:
    """Reads each image twice: to size it when the data is tokenized, and for its pixels when a step needs them."""

    vision: VisionSpec
    folder: Path  # the model's
    is_optional: bool = False  # the model also runs without its encoder, so text may hold the image token

    @cached_property
    def settings(self) -> bytes:
        """The contents of the files that configure the image processor."""
        paths = [self.folder / name for name in IMAGE_PROCESSOR_FILES]
        return b"".join(path.read_bytes() for path in paths if path.is_file())

    @cached_property
    def _processor(self) -> Any:
        import_extra("PIL", "pillow", "Reading images")
        if not self.settings:
            raise UserError(
                f"The data has images, but {self.folder} has no {IMAGE_PROCESSOR_FILES[0]}. Copy the model's there"
            )
        processor = pkgutil.resolve_name(self.vision.image_processor).from_pretrained(self.folder)
        _, frames, patch_size, _ = self.vision.patch_shape
        model_patches = (frames, patch_size, self.vision.merge)
        if (processor.temporal_patch_size, processor.patch_size, processor.merge_size) != model_patches:
            raise UserError(
                f"The image processor in {self.folder} cuts other patches than the model's config.json says"
            )
        return processor

    def _read(self, path: Path) -> tuple[Image, np.ndarray]:
        """Returns the image's description, and its pixels as `[patches, values of a patch]`."""
        processor = self._processor
        from PIL import Image as Pillow
        from PIL import ImageOps

        try:
            content = path.read_bytes()
            with warnings.catch_warnings(action="ignore"), Pillow.open(io.BytesIO(content)) as opened:
                if opened.width * opened.height > MAX_PIXELS:  # known from the header, before any decoding
                    raise Pillow.DecompressionBombError
                processed = processor(ImageOps.exif_transpose(opened), return_tensors="np")
        except Pillow.DecompressionBombError:
            raise RowError(f"the image {path} has more than the limit of {MAX_PIXELS:,} pixels") from None
        except Pillow.UnidentifiedImageError:
            raise RowError(f"cannot read the image {path}: it is not an image") from None
        except Exception as error:  # each of Pillow's decoders has errors of its own
            reason = getattr(error, "strerror", None) or first_line(error)
            raise RowError(f"cannot read the image {path}: {reason}") from None

        _, patch_rows, patch_columns = processed["image_grid_thw"][0]
        height = int(patch_rows) // self.vision.merge
        width = int(patch_columns) // self.vision.merge
        # What a teacher scores depends on the normalization too. The grid stands for the resizing.
        preprocessing = (height, width, list(processor.image_mean), list(processor.image_std), int(processor.resample))
        digest = hashlib.sha256(content + repr(preprocessing).encode()).hexdigest()[:32]
        return Image(path=str(path), digest=digest, height=height, width=width), processed["pixel_values"]

    def inspect(self, name: str, folder: Path) -> Image:
        """Checks and sizes the image that a row names.

        A relative path starts from `folder`, the data file's, or failing that from the working directory.
        """
        path = folder / Path(name).expanduser()
        if not path.exists() and Path(name).exists():
            path = Path(name)
        image, _ = self._read(path.absolute())
        return image

    def pixels(self, image: Image) -> Tensor:
        """Returns the pixels of an image that `inspect` has seen, as `[patches, values of a patch]`."""
        try:
            current, pixels = self._read(Path(image.path))
        except RowError as error:
            raise UserError(f"{error}. It was whole when the run began") from None
        if current.digest != image.digest:
            raise UserError(f"The image {image.path} has changed since the run began")
        return torch.from_numpy(pixels)


def _placeholder_spans(ids: Sequence[int], images: Sequence[Image], image_token: int) -> list[range]:
    """Returns where each image's placeholders are: one for each image or, in a row of ids, one for each token."""
    places = [index for index, token in enumerate(ids) if token == image_token]
    if len(places) == len(images):
        return [range(place, place + 1) for place in places]
    mismatch = RowError(f"the row has {len(images)} images, but {len(places)} image placeholders. They must match")
    sizes = [image.height * image.width for image in images]
    if len(places) != sum(sizes):
        raise mismatch
    spans = []
    used = 0
    for size in sizes:
        span = range(places[used], places[used + size - 1] + 1)
        if len(span) != size:  # other tokens lie among this image's
            raise mismatch
        spans.append(span)
        used += size
    return spans


def place_images(tokens: Tokens, images: Sequence[Image], image_token: int) -> tuple[Tokens, list[Image]]:
    """Widens each image's placeholder to all its tokens, none a target, and gives each image its `start`."""
    ids: list[int] = []
    labels: list[int] = []
    placed = []
    copied = 0
    for image, span in zip(images, _placeholder_spans(tokens.ids, images, image_token), strict=True):
        ids += tokens.ids[copied : span.start]
        labels += tokens.labels[copied : span.start]
        placed.append(replace(image, start=len(ids)))
        size = image.height * image.width
        ids += [image_token] * size
        labels += [NO_TARGET] * size
        copied = span.stop
    return Tokens(ids + tokens.ids[copied:], labels + tokens.labels[copied:]), placed


def outside_images(point: int, images: Sequence[Image]) -> int:
    """Returns the nearest place at or before `point` where tokens can be cut."""
    for image in images:
        if image.start < point <= image.stop:
            return image.start
    return point


def inspect_images(row: NamedRow, folder: Path, reader: ImageReader | None) -> list[Image]:
    """Checks and sizes the images of a row's `images` column: one path, a list of paths, or that list as JSON text."""
    value = row.get("images")
    if not value or is_nan(value):
        return []
    paths: list[Any] = json_if_text(value, "images") if str(value).startswith("[") else [value]
    if not all(isinstance(path, str) for path in paths):
        raise RowError("images must be a list of paths")
    if reader is not None:
        return [reader.inspect(path, folder) for path in paths]
    if paths:
        raise RowError(NO_VISION)
    return []


def check_placeholders(row: Row, images: Sequence[Image], reader: ImageReader | None) -> None:
    """Refuses the image placeholders that `place_images` will not see, since the row is tokenized as text alone."""
    count = count_image_parts(row)
    if count and reader is None:
        raise RowError(NO_VISION)
    if count and reader is not None and reader.is_optional and not images:
        raise RowError(f"the row has 0 images, but {count} image placeholders. They must match")


def with_images_first(row: Row, image_count: int) -> Row:
    """Puts the images before a prompt that was given as text, which has no way to say where they go."""
    if not (image_count and isinstance(row, Conversation) and row.given_as_text):
        return row
    messages = list(row.messages)
    prompt_turn = [message["role"] for message in messages].index("user")
    text_part = {"type": "text", "text": messages[prompt_turn]["content"]}
    messages[prompt_turn] = messages[prompt_turn] | {"content": [IMAGE_PART] * image_count + [text_part]}
    return replace(row, messages=messages)
