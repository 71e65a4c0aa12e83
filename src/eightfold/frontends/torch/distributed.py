"""Keeps the quantizers of all ranks alike, under DistributedDataParallel and FSDP."""

import sys
from typing import Any

from torch import distributed
from torch.nn.parallel import DistributedDataParallel

GATHER_FIRST = (
    "The model's weights are sharded by FSDP. Gather them with get_model_state_dict and "
    "full_state_dict=True, load that into a model from `prepare_qat`, and pass that model."
)


def has_replicas(model: Any) -> bool:
    return _active_ddp() is not None or _is_under_fsdp(model)


def from_first_replica(item: Any) -> Any:
    distributed.broadcast_object_list(holder := [item], group=_group(), group_src=0)
    return holder[0]


def largest_of_replicas(tensor: Any) -> Any:
    # Under `join()`, a rank that has run out of data repeats only DDP's own collectives.
    if (ddp := _active_ddp()) is None or not ddp._join_config.enable:  # noqa: SLF001
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX, _group())
    return tensor


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def _active_ddp() -> Any:
    return DistributedDataParallel._active_ddp_module  # noqa: SLF001


def _is_under_fsdp(model: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(model, fsdp.FSDPModule)


def _group() -> Any:
    ddp = _active_ddp()
    return None if ddp is None else ddp.process_group
