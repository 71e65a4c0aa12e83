"""What TFLiteConverter makes of a SavedModel."""

from eightfold.backends.litert.interpreter import LiteRtSession
from eightfold.backends.litert.parsing import parse


def converted(source, folder=None, key="serving_default"):
    """A folder, or a `SavedGraph` by way of `folder`, converted with no data, and its runner."""
    import tensorflow as tf

    if folder:
        (folder / "saved_model.pb").write_bytes(source.serialized())
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder or source), [key])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    content = converter.convert()
    return (model := parse(content)), LiteRtSession(content, model)


def float_operators(model):
    """The kinds of those that read or give floats, but for the conversions at the model's ends."""
    ends = {*model.inputs.values(), *model.outputs.values()}
    return [
        each.kind
        for each in model.operators
        if (floats := {x for x in (*each.inputs, *each.outputs) if x and x.dtype.kind == "f"})
        and not (each.kind in ("QUANTIZE", "DEQUANTIZE", "SHAPE") and floats <= ends)
    ]
