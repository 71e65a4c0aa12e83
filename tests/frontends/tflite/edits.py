"""Ways to change a .tflite file, and so to damage it."""

import flatbuffers

from eightfold.backends.litert.schema import schema
from tests.frontends.tflite.nets import classifier

NET, RESULT = classifier()
WHOLE = NET.content(RESULT)


def edited(edit, content=WHOLE):
    """`edit` takes the file and its subgraph, as the schema's objects."""
    file = schema().ModelT.InitFromPackedBuf(content)
    edit(file, file.subgraphs[0])
    builder = flatbuffers.Builder()
    builder.Finish(file.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def changing(pick, **fields):
    return lambda file, graph: vars(pick(file, graph)).update(fields)


def kernel(file, graph):
    return graph.tensors[graph.operators[1].inputs[1]]
