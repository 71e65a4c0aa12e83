"""What a model input accepts, and how an array is made to fit it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.errors import DataError

Dims = tuple[int | str | None, ...]
"""A declared shape: for each axis its size, its symbolic name, or `None`."""


class WholeCall(dict[str, Any]):
    """Arrays by input name that go to the model together, and are never cut or regrouped."""


@dataclass(frozen=True)
class Footprint:
    """The activation bytes of one call: the largest tensor, and the total at weighted layers."""

    largest: int
    total: int


# Pickled QAT modules refer to this function by its name.
def _never(axes: object) -> bool:
    return False


@dataclass(frozen=True)
class InputSpec:
    """A model input. `None` stands for a size, or a whole shape, that is free.

    The attributes after `shape` are what the model's graph shows, where there is a graph.

    Attributes:
        axis_names: The symbolic name of each axis that has one.
        outputs: The declared shapes of the model's outputs.
        recurrent_axis: The batch axis of a recurrent layer that reads this input as it is.
        is_additive_mask: Whether it only shifts a softmax's scores, so may hold minus infinity.
        needs_scaled_pixels: Whether it takes floats, and the model does not rescale them itself.
        footprint: Estimates the model's activations from the shapes of all its inputs.
        mixes_rows: Tries whether rows affect each other, along the axes given by input name.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    axis_names: tuple[str | None, ...] = ()
    outputs: tuple[Dims | None, ...] = ()
    recurrent_axis: int | None = None
    is_additive_mask: bool = False
    needs_scaled_pixels: bool = False
    footprint: Callable[[Mapping[str, tuple[int, ...]]], Footprint] | None = field(
        default=None, compare=False, repr=False
    )
    mixes_rows: Callable[[tuple[tuple[str, int], ...]], bool] = field(
        default=_never, compare=False, repr=False
    )

    def size(self, axis: int) -> int | None:
        return self.shape[axis] if self.shape and axis < len(self.shape) else None

    def axis_name(self, axis: int) -> str | None:
        return self.axis_names[axis] if axis < len(self.axis_names) else None

    def fits(self, shape: tuple[int, ...], free_axis: int | None = None) -> bool:
        """Whether the model takes this shape, whatever its length along `free_axis`."""
        if self.shape is None:
            return True
        sizes = enumerate(zip(self.shape, shape, strict=False))
        return len(shape) == len(self.shape) and all(
            axis == free_axis or want in (None, got) for axis, (want, got) in sizes
        )

    def lacks_batch_axis(self, shape: tuple[int, ...], axis: int | None) -> bool:
        at = axis or 0
        return bool(self.shape) and self.fits((*shape[:at], 1, *shape[at:]), axis)

    def has_extra_axis(self, shape: tuple[int, ...], axis: int | None) -> bool:
        return self.shape is not None and len(shape) > 0 and self.fits(shape[1:], axis)

    def conform(self, tensor: Any, first_sample: int, axis: int | None) -> Array:
        """`tensor` as a batch of this input's type. Its length along `axis` is left unchecked."""
        where = f"Sample {first_sample}, input {self.name!r}"
        array = to_numpy(tensor)
        if self.lacks_batch_axis(array.shape, axis):
            array = np.expand_dims(array, axis or 0)
        if not self.fits(array.shape, axis):
            wanted = ", ".join("?" if size is None else str(size) for size in self.shape or ())
            raise DataError(
                f"{where}: the model takes the shape ({wanted}), but the batch has "
                f"{array.shape}.{self._shape_mismatch_hint(array.shape)}"
            )
        if self.dtype.kind == "O":
            return as_text(array)
        if not np.can_cast(array.dtype, np.float64, "same_kind"):
            raise DataError(f"{where}: the model takes {self.dtype} numbers, not {array.dtype}.")
        with np.errstate(all="ignore"):
            converted = np.asarray(array, self.dtype, order="C")
        if self.dtype.kind in "biu":
            good, fault = converted == array, f"a value that {self.dtype} cannot hold"
        elif self.is_additive_mask:
            good, fault = converted < np.inf, "NaN or plus infinity"
        else:
            good, fault = np.isfinite(converted), "NaN or infinity"
        if not good.all():
            row = int(np.argwhere(~good)[0, axis]) if array.ndim and axis is not None else 0
            raise DataError(
                f"Sample {first_sample + row}, input {self.name!r} holds {fault}. "
                "Mend or remove that sample."
            )
        return converted

    def _shape_mismatch_hint(self, shape: tuple[int, ...]) -> str:
        fits = partial(self.fits, free_axis=0)
        for batch in (shape, (1, *shape)):
            if len(batch) > 2 and fits((batch[0], batch[-1], *batch[1:-1])):
                return " It looks like NHWC data for an NCHW model: use np.moveaxis(x, -1, 1)."
            if len(batch) > 2 and fits((batch[0], *batch[2:], batch[1])):
                return " It looks like NCHW data for an NHWC model: use np.moveaxis(x, 1, -1)."
        if fits((*shape, 1)) or fits((*shape[:1], 1, *shape[1:])):
            return " It seems to lack a channel axis of size 1."
        if len(shape) == 1:
            return (
                " If these are labels, give them with the inputs: as the tuple (inputs, labels), "
                "or as `labels` in a .npz file or labels.npy in a folder."
            )
        if self.shape and len(shape) == len(self.shape):
            return " Preprocess the data to that size, or export the model with that axis dynamic."
        return " Preprocess the data as for the float model."


# `None` while a subclassed Keras model's inputs are still unknown.
Inputs = Sequence[InputSpec] | None


def is_structure(item: Any) -> bool:
    """Whether `item` is a sequence of tensors, rather than one tensor written out in lists."""
    if not isinstance(item, list | tuple) or all(map(np.isscalar, item)):
        return False
    return isinstance(item, tuple) or any(not isinstance(r, list) or is_structure(r) for r in item)


def as_text(array: Array) -> Array:
    """Strings as ONNX Runtime takes them. TensorFlow keeps them as UTF-8."""
    texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.flat]
    return np.array(texts, object).reshape(array.shape)


def to_numpy(tensor: Any) -> Array:
    """Any backend's tensor, or plain Python numbers, as an array."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        if "bfloat16" in str(tensor.dtype):
            tensor = tensor.float()
    try:
        return np.asarray(tensor)
    except (TypeError, ValueError) as cause:
        raise DataError(
            f"A {type(tensor).__name__} in the data is not an array: {cause}"
        ) from cause
