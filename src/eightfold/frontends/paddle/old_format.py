"""Reads a `.pdmodel`, the format of Paddle 2, as a program of Paddle 3.

Paddle's own loader for it switches the whole process to the old format while it runs.
"""

from pathlib import Path
from typing import Any

import numpy as np

from eightfold.errors import ModelError
from eightfold.files import read_head
from eightfold.frontends.paddle import import_paddle
from eightfold.frontends.paddle.lowering import SUPPRESSIONS
from eightfold.frontends.paddle.weights_file import require_shapes


def _description(file: Path) -> Any:
    read_head(file, ModelError)
    core = import_paddle().base.core
    try:
        return core.ProgramDesc(file.read_bytes())
    except Exception as cause:  # Paddle's errors share no narrower base.
        raise ModelError(f"{file} is not a Paddle program, or is cut off.") from cause


def load(file: Path, weights: Path, scope: Any) -> Any:
    """The program in `file`, as Paddle translates it. Its weights are put in `scope`."""
    paddle, description = import_paddle(), _description(file)
    dense = paddle.base.core.VarDesc.VarType.DENSE_TENSOR
    variables = description.block(0).all_vars()
    shapes = {x.name(): x.shape() for x in variables if x.persistable() and x.type() == dense}
    if shapes:
        require_shapes(weights, shapes)
        names, place = sorted(shapes), paddle.base.core.Place()
        place.set_place(paddle.CPUPlace())
        tensors = [scope.var(name).get_tensor() for name in names]
        for tensor in tensors:  # Paddle loads a tensor to the device that its memory is on.
            tensor.set(np.zeros(1, np.float32), paddle.CPUPlace())
        paddle.base.core.load_combine_func(str(weights), names, tensors, False, place)
    _free_the_count_of_detections(description.block(0))
    return paddle.pir.translate_to_pir(description)


def _free_the_count_of_detections(block: Any) -> None:
    """Correct the shapes after an NMS, to which Paddle 2 gave a row for each candidate box."""
    corrected: set[str] = set()
    for op in map(block.op, range(block.op_size())):
        if op.type() in SUPPRESSIONS:
            for name in op.output_arg_names():
                result = block.find_var(name.encode())
                result.set_shape([-1, *result.shape()[1:]])
        elif op.type() == "fetch" or corrected.isdisjoint(op.input_arg_names()):
            continue
        elif not op.has_attr("sub_block"):
            op.infer_shape(block)
        corrected.update(op.output_arg_names())


def layer_path(op: Any) -> str:
    """The old format has no layers, so an operator goes by the name of its weights, if any."""
    makers = [x.get_defining_op() for x in op.operands_source() if x.initialized()]
    for maker in makers:
        if maker.name() == "builtin.parameter":
            name: str = maker.attrs()["parameter_name"]
            return f"/{name.rsplit('.', 1)[0]}/"
    # A bias comes through a reshape, and a recurrent layer's weights come as a list.
    carriers = [x for x in makers if x.name() in ("pd_op.reshape", "builtin.combine")]
    return next((path for path in map(layer_path, carriers) if path != "/"), "/")
