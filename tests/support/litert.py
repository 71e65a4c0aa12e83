"""Ways to run and look at a .tflite file that do not rely on Eightfold."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")


def content_of(model):
    """From a result, a path or bytes."""
    if isinstance(model, str | Path):
        return Path(model).read_bytes()
    if isinstance(model, bytes):
        return model
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, "model.tflite"))
        return path.read_bytes()


def interpreter(model, xnnpack=True):
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(
        model_content=content_of(model), num_threads=1, experimental_op_resolver_type=resolver
    )


def run_lite(model, feeds, xnnpack=True):
    """The outputs by name. `feeds` is a dict, or the array for the only input."""
    runner = interpreter(model, xnnpack).get_signature_runner()
    return runner(**feeds if isinstance(feeds, dict) else dict.fromkeys(ends(model)[0], feeds))


def ends(model):
    runner = interpreter(model).get_signature_runner()
    return runner.get_input_details(), runner.get_output_details()


def operators(model):
    return Counter(node["op_name"] for node in interpreter(model, False)._get_ops_details())


def float_layers(model):
    """How many layers read float weights."""
    nodes = interpreter(model, xnnpack=False)._get_ops_details()
    return sum(x["op_name"] in LAYERS and x["operand_types"][1] == np.float32 for x in nodes)


def is_one_partition(model):
    """Whether XNNPACK runs it all, from the inputs to the outputs."""
    loaded = interpreter(model)
    loaded.allocate_tensors()
    parts = [node for node in loaded._get_ops_details() if node["op_name"] == "DELEGATE"]
    inputs, outputs = ({x["index"] for x in side.values()} for side in ends(model))
    return len(parts) == 1 and inputs <= {*parts[0]["inputs"]} and outputs == {*parts[0]["outputs"]}
