"""PyTorch as a `Framework`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.fx.traceback
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.frontends.eager.framework import (
    RECORD,
    USE_CONVERT,
    Exported,
    Forward,
    Framework,
    Listener,
)
from eightfold.frontends.eager.quantizers import QUANTIZERS, RANGES, STEPS
from eightfold.frontends.eager.signature import Signature
from eightfold.frontends.torch import adapters, compiling, distributed
from eightfold.frontends.torch.export import export
from eightfold.frontends.torch.operations import Interceptor
from eightfold.frontends.torch.rounding import RoundRectified, RoundStraightThrough, fuses_relu
from eightfold.frontends.torch.state import full_precision, keeping

_NO_EXPORTED_PROGRAM = (
    "An exported program hides a module's layers. Pass the module from before torch.export, or "
    'turn the program into ONNX with torch.onnx.export(program, f="model.onnx").'
)
_NO_DATA_PARALLEL = (
    "nn.DataParallel is not supported: its replicas would share one model's quantizers. Pass "
    "`model.module`, and train with DistributedDataParallel."
)


def _reduced(function: Any, x: Any, axis: Any = (), keepdims: bool = False) -> Any:
    return function(x, axis, keepdims)


class Torch(Framework):
    name, module_type = "PyTorch", nn.Module
    xp = SimpleNamespace(
        **{
            name: getattr(torch, name)
            for name in """abs all clip concatenate exp isfinite logical_and reshape round sqrt
            squeeze stack where zeros_like""".split()
        },
        max=partial(_reduced, torch.amax),
        min=partial(_reduced, torch.amin),
        maximum=torch.clamp_min,
        minimum=torch.clamp_max,
        split=lambda x, parts, axis: torch.chunk(x, parts, axis),
        transpose=torch.permute,
        stop_gradient=torch.detach,
        extremes=lambda x: torch.stack(torch.aminmax(x)),
        as_float=lambda x: x.float(),
        cast_like=lambda x, other: x.to(other.dtype),
        unstack=torch.unbind,
    )

    def advice_for(self, given: Any) -> str:
        if isinstance(given, torch.export.ExportedProgram):
            return _NO_EXPORTED_PROGRAM
        return super().advice_for(given)

    def opened(self, model: Any) -> Any:
        # The module of an exported program gets an `eval` that only raises.
        if getattr(model.eval, "__module__", "").startswith("torch.export"):
            raise ModelError(_NO_EXPORTED_PROGRAM)
        if any(isinstance(module, nn.DataParallel) for module in model.modules()):
            raise ModelError(_NO_DATA_PARALLEL)
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            raise ModelError(
                "TorchScript hides a module's layers. Pass the module from before torch.jit, or "
                "export it with torch.onnx.export(..., dynamo=False)."
            )
        if isinstance(model, nn.parallel.DistributedDataParallel):
            return self.opened(model.module)
        model = adapters.qat_model_in(model)
        return self.opened(model._orig_mod) if hasattr(model, "_orig_mod") else model  # noqa: SLF001

    def modules(self, model: Any) -> list[tuple[str, Any]]:
        return list(model.named_modules(remove_duplicate=False))

    def child(self, module: Any, name: str) -> Any:
        return module._modules.get(name)  # noqa: SLF001

    layer_in = staticmethod(adapters.layer_in)
    merge_in_training = staticmethod(adapters.merge_in_training)
    merged = staticmethod(adapters.merged)

    def tensors(self, model: Any) -> dict[str, Any]:
        return dict(model.named_parameters()) | dict(model.named_buffers())

    def copying(self) -> AbstractContextManager[Any]:
        return torch.inference_mode(False)  # type: ignore[no-any-return]

    def caching_weights(self) -> AbstractContextManager[Any]:
        return nn.utils.parametrize.cached()  # type: ignore[no-any-return]

    def keeping(self, tensors: Sequence[Any]) -> AbstractContextManager[Any]:
        return keeping(tensors)

    @contextmanager
    def evaluating(self, model: Any) -> Iterator[None]:
        if any(nn.parameter.is_lazy(x) or x.is_meta for x in model.parameters()):
            raise ModelError("The model's weights do not exist yet. Load them, or run it once.")
        if any(distributed.is_sharded(x) for x in model.parameters()):
            raise ModelError(distributed.GATHER_FIRST)
        with full_precision():
            with torch.inference_mode(False), torch.no_grad():
                floats = (x for x in self.tensors(model).values() if x.is_floating_point())
                if any(x.dtype != torch.float32 for x in floats):
                    model.float()
            for module in model.modules():  # After `compile()`, each size would compile anew.
                vars(module).pop("_compiled_call_impl", None)
            model.eval()
            yield

    def replace_forward(self, module: Any, wrapper: Any, shown: inspect.Signature) -> None:
        wrapper.__signature__, wrapper.__name__ = shown, "forward"
        vars(module)["forward"] = wrapper

    def is_tensor(self, item: object) -> bool:
        return isinstance(item, torch.Tensor)

    def is_trained(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def tensor(self, array: Array, beside: Any) -> Any:
        with torch.inference_mode(False):  # An inference tensor could not be used in training.
            return torch.tensor(np.array(array), device=getattr(beside, "device", None))

    def place_of(self, tensor: Any) -> Any:
        return tensor.device

    def assign(self, tensor: Any, value: Any) -> None:
        with torch.no_grad():
            tensor.copy_(value)

    def keep(self, model: Any, name: str, array: Array, trains: bool) -> None:
        tensor = self.tensor(array, next(iter(self.tensors(model).values()), None))
        if name in vars(model)["_parameters"] | vars(model)["_buffers"]:
            if not distributed.is_sharded(getattr(model, name)):  # FSDP loads its own shards.
                getattr(model, name).data = tensor
        elif trains:
            model.register_parameter(name, nn.Parameter(tensor))
        else:
            model.register_buffer(name, tensor)

    def before_loading(self, model: Any, hook: Callable[[Any, Mapping[str, Any]], None]) -> None:
        model.register_load_state_dict_pre_hook(partial(_loading, hook))
        vars(model)["_apply"] = partial(_apply_but_keep_float32, model)
        vars(model)["_replicate_for_data_parallel"] = _refuse_replicas
        # DDP must skip these buffers: their sizes may differ until the simulator syncs replicas.
        vars(model).setdefault("_ddp_params_and_buffers_to_ignore", []).extend([QUANTIZERS, RANGES])

    def guard(self, model: Any, name: str, array_of: Callable[[Any], Array]) -> None:
        model.register_state_dict_post_hook(partial(_saving, name, array_of))

    @contextmanager
    def no_grad(self) -> Iterator[None]:
        # A function mode disables nn.TransformerEncoder's fast path, which zeroes padded positions.
        with torch.no_grad(), BaseTorchFunctionMode():
            yield

    def keeping_random_state(self) -> AbstractContextManager[Any]:
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        return torch.random.fork_rng(devices)  # type: ignore[no-any-return]

    def intercepting(self, listener: Listener) -> AbstractContextManager[Any]:
        return Interceptor(listener)

    def labelling(self, record: int, path: str) -> AbstractContextManager[Any]:
        return torch.fx.traceback.annotate({RECORD: record})  # type: ignore[no-any-return]

    def export(self, model: Any, forward: Forward, signature: Signature) -> Exported:
        first = next(iter(self.tensors(model).values()), None)
        return export(model, forward, signature, getattr(first, "device", None))

    def fake_quantize(self, x: Any, scale: Any, lowest: Any, highest: Any) -> Any:
        return RoundStraightThrough.apply(x, scale, lowest, highest)

    fuses_relu = staticmethod(fuses_relu)

    def fake_quantize_relu(self, x: Any, scale: Any, highest: Any) -> Any:
        return RoundRectified.apply(x, scale, float(highest))

    def overwrite(self, tensor: Any, value: Any) -> Any:
        return tensor.copy_(value)

    def refuse_export(self) -> None:
        if compiling.is_exporting() or torch.jit.is_tracing():
            raise ModelError(USE_CONVERT)

    has_replicas = staticmethod(distributed.has_replicas)
    from_first_replica = staticmethod(distributed.from_first_replica)
    largest_of_replicas = staticmethod(distributed.largest_of_replicas)
    whole = staticmethod(distributed.whole)
    compiled_stack = staticmethod(compiling.traced_stack)

    def records_gradients(self) -> bool:
        return bool(torch.is_grad_enabled())

    def is_compiling(self) -> bool:
        return bool(torch.compiler.is_compiling())

    def while_compiling(self, owner: Any, method: str, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return compiling.really_run(id(owner), method, *args)
        return getattr(owner, method)(*args)

    def is_recomputing(self) -> bool:
        return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1  # noqa: SLF001


def _loading(hook: Any, model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    hook(model, {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)})
    if prefix + QUANTIZERS in state:  # PyTorch would truncate averaged bytes in its `state` copy.
        state[prefix + QUANTIZERS] = getattr(model, QUANTIZERS)


def _saving(name: str, array_of: Any, model: Any, state: Any, prefix: str, *_: Any) -> None:
    held = state[prefix + name]
    if held is not getattr(model, name):  # With `keep_vars`, the caller wants the buffer itself.
        state[prefix + name] = torch.tensor(array_of(model), device=held.device)


def _apply_but_keep_float32(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`Module._apply`, which `to` and `half` use. A range's moves vanish in 16 bits."""
    own = vars(model)["_parameters"] | vars(model)["_buffers"]
    before = {name: own[name].data for name in (RANGES, STEPS) if name in own}
    type(model)._apply(model, *args, **kwargs)  # noqa: SLF001
    for name, data in before.items():
        if (now := getattr(model, name)).dtype != data.dtype:
            now.data, now.grad = data.to(now.device), None
    return model


def _refuse_replicas() -> None:
    raise ModelError(_NO_DATA_PARALLEL)
