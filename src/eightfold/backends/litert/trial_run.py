"""A script that reads a .tflite file from standard input, and runs one signature on dummy data.

`interpreter.survive` starts it. It imports nothing of Eightfold, so that it starts quickly.
"""

import ast
import math
import sys
from contextlib import suppress
from typing import Any

import numpy as np

REFUSED = 65
"""The exit status for a file that LiteRT cannot load. The reason is on standard output."""

_DYNAMIC_AXIS_SIZE = 32
_LARGEST_TENSOR = 2**31 - 1  # LiteRT's kernels count elements in int32.
_MAX_ELEMENTS_TO_RUN = 1 << 28  # A graph with more elements in all is allocated, but not run.


def main(key: str, graph: int) -> int:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    content = sys.stdin.buffer.read()
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        try:
            loaded = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
        except (RuntimeError, ValueError) as error:
            sys.stdout.write(f"LiteRT cannot load it ({ascii(str(error).strip())[1:-1]})")
            return REFUSED
        # A valid file may reject dummy sizes and values, but does not crash on them.
        with suppress(RuntimeError, ValueError):
            loaded.allocate_tensors()
        with suppress(RuntimeError, ValueError):
            sizes = [math.prod(x["shape"].tolist()) for x in loaded.get_tensor_details(graph)]
            if max(sizes, default=0) > _LARGEST_TENSOR:
                sys.stdout.write(f"one of its tensors has {max(sizes):,} elements")
                return REFUSED
            if sum(sizes) > _MAX_ELEMENTS_TO_RUN:
                continue
            if key in loaded.get_signature_list():
                run = loaded.get_signature_runner(key)
                run(**{name: _dummy_input(x) for name, x in run.get_input_details().items()})
                continue
            feeds = {x["index"]: _dummy_input(x) for x in loaded.get_input_details()}
            for index, array in feeds.items():
                loaded.resize_tensor_input(index, array.shape)
            loaded.allocate_tensors()
            for index, array in feeds.items():
                loaded.set_tensor(index, array)
            loaded.invoke()
    return 0


def _dummy_input(detail: dict[str, Any]) -> Any:
    sizes = enumerate(zip(detail["shape"], detail["shape_signature"], strict=True))
    shape = [_DYNAMIC_AXIS_SIZE if axis and free < 0 and n == 1 else n for axis, (n, free) in sizes]
    return np.ones(shape, detail["dtype"])


if __name__ == "__main__":
    sys.exit(main(ast.literal_eval(sys.argv[1]), int(sys.argv[2])))
