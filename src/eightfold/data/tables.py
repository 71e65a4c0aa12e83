"""Arrays that hold all the samples along their first axis, cut into batches."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from eightfold.data.array_files import LazyArray
from eightfold.data.spec import Inputs, InputSpec, is_structure, to_numpy
from eightfold.errors import DataError, listing

# Arrays are cut into batches of about this many numbers, which bounds the activations' memory.
_BATCH_ELEMENTS = 200_000
_LARGEST_BATCH = 64
_ELEMENTS_PER_TOKEN = 256


class UnevenArraysError(DataError):
    """Whoever read the arrays from a file adds its name."""


def read_table(table: Any, labels: Any, inputs: Inputs) -> Iterator[Any]:
    """The batches of an array or a dict of arrays, each with its labels if there are any."""
    if not isinstance(table, Mapping):
        require_one_input(inputs, "An array without a name")
    by_name = table if isinstance(table, Mapping) else {None: table}
    columns = {name: _sliceable(column) for name, column in by_name.items()}
    labels = _label_column(labels)

    def item(rows: Any) -> Any:
        part = {name: to_numpy(c[rows if c.shape else ...]) for name, c in columns.items()}
        feeds = part.get(None, part)
        return feeds if labels is None else (feeds, to_numpy(labels[rows]))

    specs: dict[str | None, InputSpec] = {None: inputs[0]} if inputs else {}
    specs |= {spec.name: spec for spec in inputs or ()}
    known = [(specs[n], c.shape) for n, c in columns.items() if n in specs and c.shape]
    lengths = {name or "inputs": c.shape[0] for name, c in columns.items() if c.shape}
    if not lengths or (known and all(spec.lacks_batch_axis(shape) for spec, shape in known)):
        yield item(...)
        return
    if labels is not None:
        lengths["labels"] = labels.shape[0] if labels.shape else 0
    if len(set(lengths.values())) > 1:
        raise UnevenArraysError(f"The arrays hold different numbers of samples: {lengths}.")
    count = max(lengths.values())
    if any(spec.has_extra_axis(shape) for spec, shape in known):
        yield from map(item, range(count))
        return
    step = _batch_size(columns.values())
    yield from (item(slice(start, start + step)) for start in range(0, count, step))


def require_one_input(inputs: Inputs, what: str) -> None:
    if inputs and len(inputs) > 1:
        raise DataError(
            f"{what} is ambiguous for a model with several inputs. Pass a dict of arrays, or an "
            f".npz file, with the keys {listing((spec.name for spec in inputs), 32)}."
        )


def _sliceable(column: Any) -> Any:
    return column if isinstance(column, LazyArray) else to_numpy(column)


def _label_column(labels: Any) -> Any:
    """A model with several heads has no one accuracy, so its labels are dropped."""
    if isinstance(labels, Mapping):
        return _label_column(*labels.values()) if len(labels) == 1 else None
    if labels is None or (isinstance(labels, tuple) and is_structure(labels)):
        return None
    return _sliceable(labels)


def _batch_size(columns: Iterable[Any]) -> int:
    cost = sum(
        math.prod(c.shape[1:]) * (_ELEMENTS_PER_TOKEN if c.dtype.kind == "i" else 1)
        for c in columns
    )
    return max(1, min(_LARGEST_BATCH, _BATCH_ELEMENTS // max(cost, 1)))
