"""Turns off reduced-precision math, such as TF32, while a model runs as the reference."""

import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import keras


def exact_products() -> AbstractContextManager[Any]:
    """A scope in which the backend multiplies in full float32, restoring its settings after."""
    name = keras.backend.backend()
    scopes = {"jax": _full_precision_in_jax, "tensorflow": _in_tensorflow, "torch": _in_torch}
    return scopes[name](importlib.import_module(name)) if name in scopes else nullcontext()


def uncompiled() -> AbstractContextManager[Any]:
    """A scope that runs `tf.function`s as Python, so none caches a trace with our settings."""
    if keras.backend.backend() != "tensorflow":
        return nullcontext()
    from eightfold.frontends.keras.tensorflow_code.bridge import functions_inlined

    return functions_inlined(on_real_tensors=True)


def _full_precision_in_jax(jax: Any) -> Any:
    return jax.default_matmul_precision("highest")


@contextmanager
def _in_tensorflow(tf: Any) -> Iterator[None]:
    settings = tf.config.experimental
    before = settings.tensor_float_32_execution_enabled()
    settings.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        settings.enable_tensor_float_32_execution(before)


@contextmanager
def _in_torch(torch: Any) -> Iterator[None]:
    cuda, cudnn, mkldnn = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    if hasattr(cudnn, "conv"):  # Since PyTorch 2.9, each kind of op has its own setting.
        owners = [cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
        name, exact = "fp32_precision", "ieee"
    else:
        owners, name, exact = [cuda.matmul, cudnn], "allow_tf32", False  # type: ignore[assignment]
    with ExitStack() as stack:
        for owner in owners:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, exact)
        yield
