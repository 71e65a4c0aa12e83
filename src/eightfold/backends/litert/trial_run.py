"""A program that runs one signature of the .tflite file on its standard input, on made-up values.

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

_FREE_LENGTH = 32
_LARGEST_TENSOR = 2**31 - 1  # LiteRT's kernels count elements in int32.
_MOST_TO_RUN = 1 << 28  # Elements in all. A larger graph is only prepared.


def main(key: str, graph: int) -> int:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    content = sys.stdin.buffer.read()
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        try:
            loaded = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
        except (RuntimeError, ValueError) as error:
            sys.stdout.write(f"LiteRT cannot load it ({ascii(str(error).strip())[1:-1]})")
            return REFUSED
        # A sound file may refuse made-up sizes and values, but does not crash on them.
        with suppress(RuntimeError, ValueError):
            loaded.allocate_tensors()
        with suppress(RuntimeError, ValueError):
            sizes = [math.prod(x["shape"].tolist()) for x in loaded.get_tensor_details(graph)]
            if max(sizes, default=0) > _LARGEST_TENSOR:
                sys.stdout.write(f"one of its tensors has {max(sizes):,} elements")
                return REFUSED
            if sum(sizes) > _MOST_TO_RUN:
                continue
            if key in loaded.get_signature_list():
                run = loaded.get_signature_runner(key)
                run(**{name: _made_up(x) for name, x in run.get_input_details().items()})
                continue
            feeds = {x["index"]: _made_up(x) for x in loaded.get_input_details()}
            for index, array in feeds.items():
                loaded.resize_tensor_input(index, array.shape)
            loaded.allocate_tensors()
            for index, array in feeds.items():
                loaded.set_tensor(index, array)
            loaded.invoke()
    return 0


def _made_up(end: dict[str, Any]) -> Any:
    sizes = enumerate(zip(end["shape"], end["shape_signature"], strict=True))
    shape = [_FREE_LENGTH if axis and free < 0 and n == 1 else n for axis, (n, free) in sizes]
    return np.ones(shape, end["dtype"])


if __name__ == "__main__":
    sys.exit(main(ast.literal_eval(sys.argv[1]), int(sys.argv[2])))
