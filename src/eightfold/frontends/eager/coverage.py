"""Notes the weights that training has changed by a route that passes their quantizers by."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from eightfold.frontends.eager.framework import Framework


class Coverage:
    """Compares the weights that got a gradient with those whose quantizer ran, by their paths.

    Attributes:
        is_known: False once the model was compiled, since compiled code reports nothing.
        is_paused: Whether the user has switched the quantizers off, and so means to train in float.
    """

    def __init__(self) -> None:
        self.simulated, self._trained = set[str | None](), set[str]()
        self.is_known, self.is_paused, self._is_watching = True, False, False

    def watch(self, framework: Framework, paths: Iterable[str], find: Callable[[str], Any]) -> None:
        if not self._is_watching:
            self._is_watching = True
            for path in paths:
                if framework.is_trained(weights := find(path)):
                    framework.watch_gradient(weights, partial(_note, weakref.ref(self), path))

    def note_gradient(self, path: str) -> None:
        if not self.is_paused:
            self._trained.add(path)

    def skipped(self) -> list[str]:
        return sorted(self._trained - self.simulated) if self.is_known else []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_watching": False}  # A copy of a parameter has no hooks.


def _note(coverage: "weakref.ref[Coverage]", path: str) -> None:
    if (own := coverage()) is not None:
        own.note_gradient(path)
