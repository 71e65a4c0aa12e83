"""Sparse weights, and MediaPipe's own transposed convolution, as LiteRT runs them."""

import flatbuffers
import numpy as np
import pytest

import eightfold as ef
from eightfold.backends.litert.model import Operator, Tensor
from eightfold.backends.litert.parsing import parse
from eightfold.backends.litert.schema import IDENTIFIER, schema
from eightfold.backends.litert.serializing import serialize
from eightfold.backends.litert.sparsity import densified
from tests.frontends.tflite.nets import Net
from tests.support import normal, sqnr
from tests.support.litert import run_lite

CLASSES = schema()


def edited(content, change):
    file = CLASSES.ModelT.InitFromPackedBuf(content, 0)
    change(file, file.subgraphs[0])
    builder = flatbuffers.Builder()
    builder.Finish(file.Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())


def sparse_rows(matrix, block):
    """A matrix's nonzero blocks of `block` columns, and the lists that say where they are."""
    blocks = matrix.reshape(len(matrix), -1, block)
    rows, columns = np.nonzero(blocks.any(axis=2))
    kind, vector = CLASSES.SparseIndexVector.Int32Vector, CLASSES.Int32VectorT
    segments = np.searchsorted(rows, np.arange(len(matrix) + 1)).tolist()
    levels = [
        CLASSES.DimensionMetadataT(0, len(matrix)),
        CLASSES.DimensionMetadataT(1, 0, kind, vector(segments), kind, vector(columns.tolist())),
    ]
    if block == 1:
        return blocks[rows, columns], CLASSES.SparsityParametersT([0, 1], None, levels)
    levels.append(CLASSES.DimensionMetadataT(0, block))
    return blocks[rows, columns], CLASSES.SparsityParametersT([0, 1, 2], [1], levels)


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_weights_are_read(block):
    n, matrix = Net((2, 16)), normal(8, 16) * (normal(8, 16 // block, seed=1) > 0).repeat(block, 1)
    stored = n.constant(matrix)
    result = n("FULLY_CONNECTED", n.x, stored, None)
    n.operators[0].inputs[1] = dense = Tensor("dense", stored.dtype, stored.shape)
    n.operators.insert(0, Operator("DENSIFY", [stored], [dense], name="densify"))

    def make_sparse(file, graph):
        tensor = graph.tensors[graph.operators[0].inputs[0]]
        values, tensor.sparsity = sparse_rows(matrix, block)
        file.buffers[tensor.buffer].data = values.reshape(-1).view(np.uint8)

    content, x = edited(n.content(result), make_sparse), normal(2, 16)
    np.testing.assert_array_equal(parse(content).operators[0].inputs[1].data, matrix)
    again = run_lite(serialize(parse(content)), x)["y"]
    np.testing.assert_allclose(again, x @ matrix.T, atol=1e-4)
    quantized = ef.quantize(content, normal(8, 16), target="litert")
    assert sqnr(run_lite(content, x, xnnpack=False)["y"], quantized.predict(x)[0]) > 25


def test_mediapipes_transposed_convolution_becomes_the_builtin():
    n = Net((1, 4, 4, 8))
    operands = [1, 8, 8, 4], n.weights(4, 2, 2, 8), n.x, n.weights(4)
    result = n("TRANSPOSE_CONV", *operands, dtype="f4", padding="SAME", strideH=2, strideW=2)

    def make_custom(file, graph):
        operator, custom = graph.operators[0], CLASSES.BuiltinOperator.CUSTOM
        file.operatorCodes = [
            CLASSES.OperatorCodeT(custom, "Convolution2DTransposeBias", 1, custom)
        ]
        operator.inputs = [operator.inputs[at] for at in (2, 1, 3)]
        operator.builtinOptionsType, operator.builtinOptions = 0, None
        operator.customOptions = np.int32([1, 2, 2]).view(np.uint8)

    content, x = edited(n.content(result), make_custom), normal(8, 4, 4, 8)
    quantized = ef.quantize(content, x, target="litert")
    assert sqnr(run_lite(n.content(result), x[:1])["y"], quantized.predict(x[:1])[0]) > 30


def test_sparse_lists_are_checked_before_anything_is_allocated():
    levels = [CLASSES.DimensionMetadataT(0, size) for size in (1 << 15, 1 << 15)]
    sparsity = CLASSES.SparsityParametersT([0, 1], None, levels)
    with pytest.raises(ValueError, match="lists 1073741824 values, and stores 4"):
        densified(np.ones(4, "f"), sparsity, [1 << 15, 1 << 15])
