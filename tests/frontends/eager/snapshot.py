"""All that a user could see of a module of PyTorch or Paddle, in a form that compares with `==`."""

import numpy as np


def snapshot(model):
    modules = model.named_modules() if hasattr(model, "_modules") else model.named_sublayers()
    return {path: described(vars(module)) for path, module in [("", model), *modules]}


def described(item):
    """Containers and tensors by their identity and contents, and the rest by identity or value."""
    if isinstance(item, dict):
        return id(item), [(key, described(value)) for key, value in item.items()]
    if isinstance(item, list | tuple | set):
        return id(item), [described(part) for part in item]
    if hasattr(item, "data_ptr"):
        values = [x if x is None else bytes_of(x) for x in (item, item.is_leaf and item.grad)]
        return id(item), item.data_ptr(), str(item.dtype), item.requires_grad, values
    return item if isinstance(item, int | float | str) else id(item)


def bytes_of(tensor):
    return tensor if tensor is False else np.array(tensor.detach().numpy()).tobytes()
