"""The lowering tables' entries. Operations have the names and signatures of Keras's backend."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
