"""Settles what only a run can show of a module's signature: its packing, batch size and states."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from eightfold.data import Dataset, InputSpec, Source
from eightfold.errors import ModelError
from eightfold.frontends.eager.calls import forward_of
from eightfold.frontends.eager.checking import in_float
from eightfold.frontends.eager.detectors import OneImage
from eightfold.frontends.eager.framework import Framework
from eightfold.frontends.eager.samples import Batching, Feeds, inputs_and_samples
from eightfold.frontends.eager.signature import Parameters, Signature
from eightfold.frontends.eager.states import (
    buffers_of,
    carrying,
    holds_states,
    input_name,
    starting_states,
    written_buffers,
)


def inferred(framework: Framework, model: Any, data: Source) -> Signature:
    """The most general signature with which the module runs on its data."""
    names = [input_name(path) for path in buffers_of(framework, model)]
    parameters = Parameters(forward_of(model), names)
    general = Signature.of(parameters, data)
    if general.packing is OneImage:
        return general.for_one_sample()

    def first_that_runs(*batchings: Batching) -> Signature | None:
        candidates = _candidates(general, parameters, data, batchings)
        return next((each for each in candidates if _runs(framework, model, each)), None)

    with warnings.catch_warnings(action="ignore"):
        found = first_that_runs(*Batching)
        if found is None:
            return general  # Its first run raises the error.
        if not written_buffers(framework, model, found):
            return found.for_one_sample() if _merges_samples(framework, model, found) else found
        # A state belongs to the streams of one batch, so the file takes the data's batches.
        found = first_that_runs(Batching.AS_GIVEN, Batching.ONE) or found
        return _with_states(framework, model, found, data)


def fed(framework: Framework, model: Any, signature: Signature, data: Any) -> Any:
    """Convert data that the module takes to that of the file with this signature."""
    lacks_states = not holds_states(data, signature)
    data = Parameters(forward_of(model)).adapted(data, is_detector=signature.packing is OneImage)
    return carrying(framework, model, signature, Source.of(data)) if lacks_states else data


def _candidates(
    general: Signature, parameters: Parameters, data: Source, batchings: tuple[Batching, ...]
) -> Iterator[Signature]:
    for batching in batchings:
        found = general if batching is Batching.ANY else Signature.of(parameters, data, batching)
        yield found
        # `forward` may want a one-entry dict, and not the array in it.
        names = list(found.nesting or (spec.name for spec in found.inputs))
        if len(names) == 1 and names[0] not in parameters.names and not found.packing:
            yield replace(found, packing=dict)


def _runs(framework: Framework, model: Any, signature: Signature) -> bool:
    run = in_float(framework, model, signature)
    try:
        for feeds in signature.samples:
            run(feeds)
    except ModelError:
        return False
    return True


def _merges_samples(framework: Framework, model: Any, signature: Signature) -> bool:
    """Whether a module that the data gives one sample at a time answers once for two as well."""
    if not signature.has_only_single_samples:
        return False
    outputs = in_float(framework, model, signature)(signature.samples[0])
    return all(x.shape[:1] == (1,) and x.shape[1:2] != (2,) for x in outputs)


def _with_states(framework: Framework, model: Any, found: Signature, data: Source) -> Signature:
    """Add the states as inputs. Carrying them through the data shows which of their axes grow."""
    paths = written_buffers(framework, model, found)
    start = starting_states(framework, model, paths)
    specs = (InputSpec(name, x.dtype, (None,) * x.ndim) for name, x in start.items())
    loose = replace(found, inputs=(*found.inputs, *specs), states=paths)
    calls = Dataset(carrying(framework, model, loose, data), loose.inputs)
    feeds = _with_a_row_for_each_stream((batch.feeds for batch in calls), start)
    inputs, samples, shapes = inputs_and_samples(feeds, Batching.AS_GIVEN)
    return replace(
        loose, inputs=inputs, samples=samples, shapes=shapes, has_only_single_samples=False
    )


def _with_a_row_for_each_stream(calls: Iterator[Feeds], states: Iterable[str]) -> Iterator[Feeds]:
    """The calls, with a state that the first one broadcasts over the batch already broadcast."""
    first, *second = islice(calls, 2)
    rows = next(iter(first.values())).shape[:1]
    for name in states:
        shape = (second or [first])[0][name].shape
        sizes = zip(first[name].shape, shape, strict=True)
        if all(before == after or (before, after) == (1, *rows) for before, after in sizes):
            first[name] = np.broadcast_to(first[name], shape)
    yield from (first, *second)
    yield from calls
