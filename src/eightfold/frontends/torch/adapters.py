"""The wrappers that trainers put around a layer: PEFT's adapters, checkpointing and compiling.

A file holds one weight for a layer with a LoRA adapter, so training rounds that merged weight too.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from eightfold.errors import ModelError
from eightfold.frontends.eager.simulation import SIMULATOR

_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod")


def _is_of_peft(module: Any, name: str) -> bool:
    return any(
        x.__name__ == name and x.__module__.startswith("peft.") for x in type(module).__mro__
    )


def qat_model_in(model: Any) -> Any:
    """The QAT model that `get_peft_model` has wrapped, or else `model` itself."""
    is_wrapper = _is_of_peft(model, "PeftModel") and SIMULATOR in vars(model.get_base_model())
    return model.get_base_model() if is_wrapper else model


def layer_in(module: Any) -> Any:
    if _is_of_peft(module, "LoraLayer") and _can_merge(module):
        return layer_in(module.base_layer)
    if _is_of_peft(module, "ModulesToSaveWrapper"):
        names = () if module.disable_adapters else module.active_adapters
        copies = [module.modules_to_save[x] for x in names if x in module.modules_to_save]
        return layer_in(copies[0] if copies else module.original_module)
    children = vars(module)["_modules"]
    return next((layer_in(children[name]) for name in _WRAPPED if name in children), module)


def _can_merge(adapter: Any) -> bool:
    """Whether the adapter only adds a product to a weight, unlike DoRA and other variants."""
    is_plain = not (adapter.lora_variant or any(adapter.lora_bias.values()))
    return is_plain and type(adapter).__name__ not in ("MultiheadAttention", "ParamWrapper")


def merge_in_training(module: Any) -> bool:
    if not _is_of_peft(module, "BaseTunerLayer"):
        return False
    if not (_is_of_peft(module, "LoraLayer") and _can_merge(module)):
        raise ModelError(
            f"The adapter {type(module).__module__}.{type(module).__name__} cannot train through "
            "its layer's quantizer. Use plain LoRA, or merge it before `prepare_qat`."
        )
    vars(module)["forward"] = partial(_run_merged, module)
    return True


def _merged_weight(adapter: Any) -> Any:
    weight = adapter.get_base_layer().weight
    if adapter.merged or adapter.disable_adapters:
        return weight
    own = [
        x for x in adapter.active_adapters if x in adapter.lora_A or x in adapter.lora_embedding_A
    ]
    # Autocast would round the small update to 16 bits, where the file gets all of it.
    with torch.autocast(weight.device.type, enabled=False):
        return sum((adapter.get_delta_weight(x) for x in own), weight).to(weight.dtype)


# Pickled models refer to this function by its name.
def _run_merged(adapter: Any, /, *args: Any, **kwargs: Any) -> Any:
    weights = {"weight": _merged_weight(adapter)}
    return torch.func.functional_call(adapter.base_layer, weights, args, kwargs)


@contextmanager
def merged(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        waiting = [model]
        while waiting:
            children = vars(waiting.pop())["_modules"]
            for name, child in list(children.items()):
                if child is not None and (layer := layer_in(child)) is not child:
                    if _is_of_peft(child, "LoraLayer"):
                        weight = torch.nn.Parameter(_merged_weight(child).detach(), False)
                        _swap(stack, vars(layer)["_parameters"], "weight", weight)
                    _swap(stack, children, name, layer)
            waiting += [child for child in children.values() if child is not None]
        yield


def _swap(stack: ExitStack, table: dict[str, Any], name: str, value: Any) -> None:
    stack.callback(table.__setitem__, name, table[name])
    table[name] = value
