"""A folder of photos as samples, laid out as the model wants them."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from eightfold.arithmetic import Array
from eightfold.data.array_files import is_hidden, visible_files
from eightfold.data.spec import Inputs
from eightfold.errors import DataError, EightfoldWarning, listing
from eightfold.files import PathLike

_log = logging.getLogger(__name__)

_SUFFIXES = ".avif .bmp .gif .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
_SPLITS = {"calibration", "dev", "test", "train", "training", "val", "valid", "validation"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def is_photo(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES


def open_photo(file: Path, mode: str = "RGB") -> Image.Image:
    """A photo, upright and in `mode`. A grey one of over 8 bits comes as floats up to 255."""
    try:
        with Image.open(file) as stored:
            photo = ImageOps.exif_transpose(stored)
        return _in_8_bit_units(photo) if photo.mode[0] in "IF" else photo.convert(mode)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as cause:
        raise DataError(f"Cannot read the photo {file}: {cause}. Remove it.") from cause


class PhotoFolder:
    """The photos under a folder, as `(pixel - mean) / std`. Class subfolders give labels.

    Pixels run from 0 to 255, or from 0 to 1 when `mean` or `std` is given as fractions. With
    neither, the model must take integers or rescale its input itself: for any other model that
    takes 0 to 255, say so with `std=1`.

    Args:
        resize: `(height, width)` to stretch each photo to; or one number for its shorter side,
            before a centre crop to the model's size. By default photos are scaled and cropped to
            the model's size.
        mean: One number, or one for each channel.
        std: One number, or one for each channel.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        resize: int | tuple[int, int] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> None:
        self._path, self._resize = Path(path), resize
        self._is_scaling_given = mean is not None or std is not None
        mean, std = 0 if mean is None else mean, 1 if std is None else std
        self._mean, self._std = np.atleast_1d(np.float32(mean), np.float32(std))  # type: ignore[arg-type]
        if not ((self._std > 0).all() and np.isfinite([*self._mean, *self._std]).all()):
            raise DataError(f"mean must be finite and std above zero, not {mean} and {std}.")
        sides = np.asarray(1 if resize is None else resize)
        if sides.shape not in ((), (2,)) or sides.dtype.kind != "i" or sides.min() < 1:
            raise DataError(f"resize takes a number of pixels, or (height, width), not {resize}.")
        if not self._path.is_dir():
            raise DataError(f"{path} is not a folder of photos. Check the path.")
        self._files = list(filter(is_photo, visible_files(self._path)))
        if not self._files:
            raise DataError(
                f"{path} holds no samples: no photos (JPEG, PNG and the like), and no .npy, .npz "
                "or TFRecord files. Check the path."
            )

    def __len__(self) -> int:
        return len(self._files)

    def read(self, inputs: Inputs) -> Iterator[Any]:
        channel_axis, channels, size = self._layout(inputs)
        if inputs and inputs[0].needs_scaled_pixels and not self._is_scaling_given:
            raise DataError(
                f"The photos in {self._path} have pixels from 0 to 255, and the model does not "
                f"visibly rescale its input {inputs[0].name!r}. Give the mean and std that it was "
                "trained with: ef.PhotoFolder(path, mean=..., std=...), or --mean and --std on the "
                "command line. For pixels from 0 to 1, give std=255. If the model does take 0 to "
                "255, give std=1."
            )
        if {len(self._mean), len(self._std)} - {1, channels}:
            raise DataError(f"mean and std need 1 or {channels} numbers for this model.")
        is_fraction = self._std.max() < 1 or 0 < self._mean.max() < 1
        _log.info("Reading pixels as 0..%d, less mean, over std", 1 if is_fraction else 255)
        for file in self._files:
            pixels = self._pixels(file, _MODES[channels], size) / (255 if is_fraction else 1)
            sample = (pixels - self._mean) / self._std
            batch = (
                np.moveaxis(sample[None], 3, channel_axis) if channel_axis else sample[None, ..., 0]
            )
            yield (batch, np.array([self._labels[file]])) if self._labels else batch

    def _layout(self, inputs: Inputs) -> tuple[int | None, int, tuple[int, int] | None]:
        """The channel axis (if any), the channel count, and the model's (width, height)."""
        shape = (inputs[0].shape or ()) if inputs else (None, None, None, 3)
        is_grey_without_axis = len(shape) == 3 and 3 not in shape and None not in shape[1:]
        if len(inputs or ()) > 1 or not (len(shape) == 4 or is_grey_without_axis):
            raise DataError(
                f"{self._path} holds photos, but the model does not take one batch of images. "
                "Preprocess them yourself, and pass the arrays."
            )
        axis = None if is_grey_without_axis else 3 if shape[3] in _MODES else 1
        channels = shape[axis] if axis else 1
        if channels is None or channels not in _MODES:
            raise DataError(f"The input shape {shape} has no axis of 1, 3 or 4 colour channels.")
        height, width = shape[2:] if axis == 1 else shape[1:3]
        return axis, channels, (width, height) if width and height else None

    @cached_property
    def _labels(self) -> dict[Path, int]:
        """Each photo's class: its folder's number, or the folder's sorted index as in Keras."""
        tops = _subfolders(self._path)
        places = {file: file.relative_to(self._path).parts[:-1] for file in self._files}
        is_split = {x.name.lower() for x in tops} <= _SPLITS and any(x[1:] for x in places.values())
        folders = [x for top in tops for x in _subfolders(top)] if is_split else tops
        names = sorted({folder.name for folder in folders})
        classes = {file: parts[is_split:][:1] for file, parts in places.items()}
        if len(names) < 2 or {name.lower() for name in names} <= _SPLITS:
            return {}
        if strays := [file for file, found in classes.items() if not found]:
            if len(strays) < len(classes):
                _warn(f"{self._path} gives no labels, since {strays[0]} is in no class's folder.")
            return {}
        numbered = all(name.isdecimal() for name in names)
        if (empty := sorted({*names} - {x[0] for x in classes.values()})) and not numbered:
            _warn(f"{listing(empty)} in {self._path} has no photos, but counts as a class.")
        numbers = {name: int(name) if numbered else at for at, name in enumerate(names)}
        return {file: numbers[found[0]] for file, found in classes.items()}

    def _pixels(self, file: Path, mode: str, size: tuple[int, int] | None) -> Array:
        photo = open_photo(file, mode)
        is_deep, photo = photo.mode == "F", self._resized(photo, size)
        pixels = np.atleast_3d(np.asarray(photo, np.float32))
        planes = (np.full_like(pixels, 255) if band == "A" else pixels for band in mode)
        return np.concatenate(list(planes), axis=2) if is_deep else pixels

    def _resized(self, photo: Image.Image, size: tuple[int, int] | None) -> Image.Image:
        smooth = Image.Resampling.BILINEAR
        if isinstance(self._resize, Sequence):
            return photo.resize((self._resize[1], self._resize[0]), smooth)
        if self._resize is None:
            return ImageOps.fit(photo, size, smooth) if size and size != photo.size else photo
        width, height = size or (self._resize, self._resize)
        if self._resize < max(width, height):
            raise DataError(f"resize is {self._resize}, but the model takes {height} x {width}.")
        photo = ImageOps.cover(photo, (self._resize, self._resize), smooth)
        left, top = (photo.width - width) // 2, (photo.height - height) // 2
        return photo.crop((left, top, left + width, top + height))


def _in_8_bit_units(photo: Image.Image) -> Image.Image:
    """A grey image of over 8 bits as floats with white at 255. Pillow's `convert` would clip."""
    pixels = np.asarray(photo, np.float32)
    white = 65535 if photo.mode != "F" else 1 if pixels.max() <= 1 else 255
    return Image.fromarray(pixels * np.float32(255 / white))


def _subfolders(folder: Path) -> list[Path]:
    return [x for x in folder.iterdir() if x.is_dir() and not is_hidden([x.name])]


def _warn(message: str) -> None:
    warnings.warn(message, EightfoldWarning, stacklevel=2)
