"""What a model input accepts, and how an array is made to fit it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.errors import DataError


@dataclass(frozen=True)
class InputSpec:
    """A model input. `None` stands for a size, or a whole shape, that is free."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None

    @property
    def batch_size(self) -> int | None:
        return self.shape[0] if self.shape else None

    def lacks_batch_axis(self, shape: tuple[int, ...]) -> bool:
        return bool(self.shape) and self._fits((1, *shape))

    def has_extra_axis(self, shape: tuple[int, ...]) -> bool:
        return self.shape is not None and len(shape) > 0 and self._fits(shape[1:])

    def conform(self, tensor: Any, first_sample: int) -> Array:
        """`tensor` as a batch of this input's type. Its batch size is left to the caller."""
        where = f"Sample {first_sample}, input {self.name!r}"
        try:
            array = to_numpy(tensor)
        except DataError as error:
            raise DataError(f"{where}: {error}") from error.__cause__
        if self.lacks_batch_axis(array.shape):
            array = array[None]
        if not self._fits(array.shape):
            wanted = ", ".join("?" if size is None else str(size) for size in self.shape or ())
            raise DataError(
                f"{where}: the model takes the shape ({wanted}), but the batch has "
                f"{array.shape}.{self._shape_hint(array.shape)}"
            )
        if self.dtype.kind == "O":
            return as_text(array)
        if not np.can_cast(array.dtype, np.float64, "same_kind"):
            raise DataError(f"{where}: the model takes {self.dtype} numbers, not {array.dtype}.")
        with np.errstate(all="ignore"):
            converted = np.asarray(array, self.dtype, order="C")
        if self.dtype.kind in "biu":
            good, fault = converted == array, f"a value that {self.dtype} cannot hold"
        else:
            good, fault = np.isfinite(converted), "NaN or infinity"
        if not good.all():
            row = int(np.argwhere(~good)[0, 0]) if array.ndim else 0
            raise DataError(
                f"Sample {first_sample + row}, input {self.name!r} holds {fault}. "
                "Mend or remove that sample."
            )
        return converted

    def _fits(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(
                want in (None, got) for want, got in zip(self.shape[1:], shape[1:], strict=True)
            )
        )

    def _shape_hint(self, shape: tuple[int, ...]) -> str:
        for batch in (shape, (1, *shape)):
            if len(batch) > 2 and self._fits((batch[0], batch[-1], *batch[1:-1])):
                return " It looks like NHWC data for an NCHW model: use np.moveaxis(x, -1, 1)."
            if len(batch) > 2 and self._fits((batch[0], *batch[2:], batch[1])):
                return " It looks like NCHW data for an NHWC model: use np.moveaxis(x, 1, -1)."
        if self._fits((*shape, 1)) or self._fits((*shape[:1], 1, *shape[1:])):
            return " It seems to lack a channel axis of size 1."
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
