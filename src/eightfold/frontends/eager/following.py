"""Keeps a QAT model's modules and methods routed through its simulator, whatever is swapped in."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from eightfold.frontends.eager.calls import FOLLOWER, first_paths, follow_module
from eightfold.frontends.eager.framework import Framework


class Following:
    """The modules that a simulator follows.

    Attributes:
        modules: By the paths that they had in the trace.
        weighted: The paths of the modules that hold any parameter or buffer.
        replaced: The paths of those that have taken the place of the one that was traced.
        removed: The paths of those that are gone, which `convert` will refuse.
        has_adapters: Whether any has an adapter, such as LoRA's, around it.
    """

    def __init__(self, framework: Framework, model: Any, simulator: Any) -> None:
        self._framework, self._model, self._simulator = framework, model, simulator
        modules = first_paths(framework, model)
        self._paths, self.replaced, self.has_adapters = list(modules), set[str](), False
        self.weighted = {path for path, x in modules.items() if framework.tensors(x)}
        self.modules, self.removed = modules, set[str]()
        self._links: list[tuple[Any, str, Any]] = []
        for path, module in modules.items():
            follow_module(framework, module, path, simulator)
        self._follow_all()

    def refresh(self) -> None:
        """Follow the modules that were swapped in since the last pass, if there are any."""
        for parent, name, child in self._links:
            if self._framework.child(parent, name) is not child:
                return self._follow_all()
        return None

    def _follow_all(self) -> None:
        framework, modules, self._links = self._framework, {"": self._model}, []
        for path in self._paths[1:]:
            above, _, name = path.rpartition(".")
            if above not in modules or (child := framework.child(modules[above], name)) is None:
                self.removed.add(path)
                continue
            self._links.append((modules[above], name, child))
            module, before = framework.layer_in(child), self.modules.get(path)
            if module is not before and any(x is before for _, x in framework.modules(module)):
                module = before  # It has only been put into a container.
            modules[path] = module
            self.has_adapters |= framework.merge_in_training(child)
            if vars(module).get(FOLLOWER) is not self._simulator:
                follow_module(framework, module, path, self._simulator)
                self.replaced.add(path)
        self.modules, places = modules, self._simulator.taps.places
        for path, name in places.methods if places else ():
            if path in modules and name not in vars(modules[path]):
                wrapper = partial(_followed_method, path, modules[path], name)
                shown = inspect.signature(getattr(modules[path], name))
                vars(wrapper).update(__signature__=shown, __name__=name)
                vars(modules[path])[name] = wrapper


# Pickled models refer to this function by its name.
def _followed_method(path: str, module: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run a method that `forward` uses, so that its ops are quantized on a direct call too."""
    method = partial(getattr(type(module), name), module, *args, **kwargs)
    follower: Any = vars(module).get(FOLLOWER)
    if not hasattr(follower, "method"):  # The module is being exported.
        return method()
    return follower.method(path, module, name, method)
