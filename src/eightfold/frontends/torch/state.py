"""Saves and restores a module's tensors and PyTorch's precision settings."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# The fp32 precision settings, parents first. PyTorch's public API cannot set all of them.
_PRECISIONS = [
    ("generic", "all"),
    *((x, op) for x in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]
_precision, _set_precision = (
    torch._C._get_fp32_precision_getter,  # noqa: SLF001
    torch._C._set_fp32_precision_setter,  # noqa: SLF001
)


@contextmanager
def full_precision() -> Iterator[None]:
    """Disable TF32 and autocast, through both PyTorch's older and newer switches."""
    before = {key: _precision(*key) for key in _PRECISIONS}
    for key in _PRECISIONS:
        _set_precision(*key, "ieee")
    products = torch.get_float32_matmul_precision()
    try:
        convolutions = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # PyTorch raises if the old switch allows TF32 and the new one is "ieee".
        convolutions = True
    try:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(products)
        torch.backends.cudnn.allow_tf32 = convolutions
        for key, value in before.items():
            _set_precision(*key, "none")
            if _precision(*key) != value:
                _set_precision(*key, value)


class _Backups(TorchDispatchMode):  # type: ignore[misc]
    """Copy-on-write backups: saves a tensor's storage just before an operator writes to it."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Sequence[Any]) -> None:
        super().__init__()
        self._unsaved = {id(x): x for x in map(_storage_of, tensors) if x is not None}
        self._saved: list[tuple[Any, Any]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def save(self, tensor: Any) -> None:
        if (storage := self._unsaved.pop(id(_storage_of(tensor)), None)) is not None:
            self._saved.append((storage, storage.clone()))

    def restore(self) -> None:
        for storage, backup in self._saved:
            if storage.nbytes() != backup.nbytes():
                storage.resize_(backup.nbytes())
            storage.copy_(backup)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, getattr(func, "_schema", None)
        for at, argument in enumerate(schema.arguments if schema and schema.is_mutable else ()):
            if argument.alias_info and argument.alias_info.is_write:
                given = args[at] if at < len(args) else kwargs.get(argument.name)
                for tensor in given if isinstance(given, list | tuple) else [given]:
                    self.save(tensor)
        if "_norm" in str(func):  # Norm ops update running statistics without declaring a write.
            for tensor in args[1:]:
                self.save(tensor)
        return func(*args, **kwargs)


def _storage_of(item: Any) -> Any:
    is_dense = type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout is torch.strided
    return item.untyped_storage() if is_dense and not item.is_meta else None


@contextmanager
def keeping(tensors: Sequence[Any]) -> Iterator[None]:
    """Restore the tensors' values, dtypes, gradients and `requires_grad` after the block."""
    tensors = [x for x in tensors if not torch.nn.parameter.is_lazy(x)]
    with ExitStack() as stack:
        for x in tensors:
            if x.is_leaf:
                stack.callback(_restore_tensor_state, x, x.data, x.grad, x.requires_grad)
                x.grad = None
        backups = _Backups(tensors)
        stack.callback(backups.restore)
        with backups:
            yield


def _restore_tensor_state(tensor: Any, data: Any, gradient: Any, requires_grad: bool) -> None:
    if _storage_of(tensor) is not _storage_of(data) or tensor.dtype != data.dtype:
        tensor.data = data
    tensor.grad = gradient
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
