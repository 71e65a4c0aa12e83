"""The buffers that `forward` writes, which the file takes as inputs and gives as outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from eightfold.data import Dataset, Source, to_numpy
from eightfold.data.spec import Inputs, WholeCall
from eightfold.errors import ModelError
from eightfold.frontends.eager.borrowing import Loan
from eightfold.frontends.eager.calls import first_paths, run, unfollow
from eightfold.frontends.eager.framework import Framework
from eightfold.frontends.eager.samples import Feeds, made_up

if TYPE_CHECKING:
    from eightfold.frontends.eager.signature import Signature

OUTPUT_SUFFIX = "_out"


def input_name(path: str) -> str:
    """The name of a buffer's input. The word "state" tells `verify` what it is, in any file."""
    return path if path.rpartition(".")[2].split("_")[-1] == "state" else f"{path}_state"


def buffers_of(framework: Framework, model: Any) -> dict[str, Any]:
    readable = set(map(id, framework.tensors(model).values()))
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in first_paths(framework, model).items()
        for name, buffer in vars(module)["_buffers"].items()
        if id(buffer) in readable and _is_dense(buffer)
    }


def _is_dense(buffer: Any) -> bool:
    return buffer is not None and "sparse" not in str(getattr(buffer, "layout", ""))


def call_with_states(
    model: Any, paths: tuple[str, ...], tensors: Mapping[str, Any], call: Callable[[], Any]
) -> tuple[Any, dict[str, Any]]:
    """Run `call` with the buffers at `paths` set from `tensors`. Returns their new values too."""
    places = {}
    for path in paths:
        *holders, key = path.split(".")
        module = model
        for holder in holders:
            module = getattr(module, holder)
        places[input_name(path)] = vars(module)["_buffers"], key
    own = {name: table[key] for name, (table, key) in places.items()}
    try:
        for name, (table, key) in places.items():
            table[key] = tensors[name].clone()  # An exporter refuses writes to its inputs.
        return call(), {name + OUTPUT_SUFFIX: table[key] for name, (table, key) in places.items()}
    finally:
        for name, (table, key) in places.items():
            table[key] = own[name]


def written_buffers(framework: Framework, model: Any, signature: Signature) -> tuple[str, ...]:
    """The paths of the buffers through which one call changes the results of a later one.

    A table that the first call fills once is no state, and nor is a counter that nothing reads.
    """
    if not buffers_of(framework, model):
        return ()
    loan, feeds = Loan(framework, model), signature.samples[0]

    def outputs(feeds: Feeds) -> Feeds:
        with framework.keeping_random_state():
            return _copies(run(framework, model, signature, feeds))

    def buffers() -> Feeds:
        return _copies(buffers_of(framework, model))

    with loan.evaluating():
        unfollow(framework, model)
        start, fresh, first = buffers(), outputs(feeds), buffers()
        if not (written := _differing(start, first)):
            return ()
        try:
            outputs(made_up(feeds))
        except ModelError:  # The module may reject synthetic inputs.
            outputs(feeds)
        moving = [path for path in _differing(first, buffers()) if path in start]
        if not moving:
            return ()
        if not _differing(fresh, outputs(feeds)):
            # A long delay line shows nothing after three calls, so disturb all of its values.
            for path, buffer in buffers_of(framework, model).items():
                if path in moving and to_numpy(buffer).dtype.kind == "f":
                    framework.assign(buffer, buffer + 1)
            if not _differing(fresh, outputs(feeds)):
                return ()
    flags = [path for path in written if start[path].shape == first[path].shape]
    return tuple(path for path in start if path in moving or path in flags)


def starting_states(framework: Framework, model: Any, paths: tuple[str, ...]) -> Feeds:
    with Loan(framework, model).evaluating():
        buffers = buffers_of(framework, model)
        return _copies({input_name(path): buffers[path] for path in paths})


def holds_states(item: Any, signature: Signature) -> bool:
    """Whether a batch gives all the states that the file takes, if it takes any."""
    given = item[0] if isinstance(item, tuple | list) and item else item
    return all(isinstance(given, Mapping) and input_name(x) in given for x in signature.states)


def carrying(framework: Framework, model: Any, signature: Signature, source: Source) -> Source:
    """Give each batch the states that the one before it has left, unless it holds its own."""
    loan, start = Loan(framework, model), starting_states(framework, model, signature.states)
    names = list(start)
    for spec in signature.inputs[-len(names) :]:
        sizes = zip(spec.shape or (), start[spec.name].shape, strict=True)
        shape = [own if fixed is None else fixed for fixed, own in sizes]
        start[spec.name] = np.broadcast_to(start[spec.name], shape).copy()

    def after(feeds: Feeds) -> Feeds:
        with loan.evaluating():
            unfollow(framework, model)
            results = _copies(run(framework, model, signature, feeds))
        return {name: results[name + OUTPUT_SUFFIX] for name in names}

    @cache
    def has_its_own() -> bool:
        return holds_states(next(iter(source.read(None)), None), signature)

    def calls(inputs: Inputs) -> Iterator[Any]:
        if inputs is None or has_its_own() or all(x.name not in names for x in inputs):
            yield from source.items_for(inputs)
            return
        feeds = None
        for batch in Dataset(source, [x for x in inputs if x.name not in names]):
            feeds = WholeCall(batch.feeds | (start if feeds is None else after(feeds)))
            is_labelled = batch.labels is not None and not batch.filled_to
            yield (feeds, batch.labels) if is_labelled else feeds

    return Source(calls)


def _copies(tensors: Mapping[str, Any]) -> Feeds:
    return {name: np.array(to_numpy(x)) for name, x in tensors.items()}


def _differing(before: Feeds, after: Feeds) -> list[str]:
    both = (name for name in before if name in after)
    return [x for x in both if not np.array_equal(before[x], after[x], equal_nan=True)]
