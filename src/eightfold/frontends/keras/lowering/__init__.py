"""Lowerings of Keras ops and layers to ONNX. Ops keep the backend's names and signatures."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
