"""Small models with known weak points, and faults to plant in them."""

import numpy as np
from onnx import numpy_helper

import eightfold as ef
from eightfold.quanters import AUTO
from tests.support import Graph, model_from, normal

IMAGES = normal(24, 3, 8, 8)


def chain(outlier=1.0):
    """c1, c2, c3 and head. `outlier` scales one channel of c2 up, and its readers in c3 down."""
    w2, w3 = normal(16, 16, 3, 3, seed=2, scale=0.12), normal(16, 16, 3, 3, seed=3, scale=0.12)
    w2[5] *= outlier
    w3[:, 5] /= outlier
    return model_from(
        """net (float[N, 3, 8, 8] x) => (float[N, 10] head) {
            c1 = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
            r1 = Relu(c1)
            c2 = Conv<pads = [1, 1, 1, 1]>(r1, w2)
            r2 = Relu(c2)
            c3 = Conv<pads = [1, 1, 1, 1]>(r2, w3, b3)
            r3 = Relu(c3)
            flat = Flatten(r3)
            head = Gemm(flat, w4)
        }""",
        w1=(16, 3, 3, 3),
        b1=(16,),
        w2=w2,
        w3=w3,
        b3=(16,),
        w4=(1024, 10),
    )


def outlier_behind_relu6():
    """`chain` with one wide channel in c2, which the default effort's gains cannot reach."""
    model = chain(outlier=300)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, factor in {"w2": 1 / 300, "w3": 300}.items():
        scaled = numpy_helper.to_array(tensors[name]) * np.float32(factor)
        tensors[name].CopyFrom(numpy_helper.from_array(scaled, name))
    limits = [numpy_helper.from_array(np.array(end, "f"), f"limit{end}") for end in (0, 6)]
    model.graph.initializer.extend(limits)
    (clamp,) = (node for node in model.graph.node if node.name == "r2")
    clamp.op_type = "Clip"
    clamp.input.extend(limit.name for limit in limits)
    return model


def encoder():
    """An embedding, a normalization and a feed-forward block, with a padding mask."""
    return model_from(
        """net (int64[N, T] ids, int64[N, T] attention_mask) => (float[N, T, 32] y) {
            embed = Gather(table, ids)
            norm = LayerNormalization(embed, gamma, beta)
            up = MatMul(norm, w1)
            biased = Add(up, b1)
            act = Tanh(biased)
            down = MatMul(act, w2)
            sum = Add(down, norm)
            mask = Cast<to = 1>(attention_mask)
            column = Unsqueeze(mask, last)
            y = Mul(sum, column)
        }""",
        table=normal(50, 32),
        gamma=1 + normal(32, scale=0.1),
        beta=(32,),
        w1=(32, 64),
        b1=(64,),
        w2=(64, 32),
        last=np.array([2]),
    )


def sentences():
    ids = np.random.default_rng(0).integers(50, size=(16, 12))
    return {"ids": ids, "attention_mask": (np.arange(12) < 4 + np.arange(16)[:, None] // 2) * 1}


def planted(layer, model=None, data=IMAGES, activation=AUTO, weight=AUTO, **settings):
    config = ef.QuantConfig(**settings)
    config.add_name_config(layer, activation=activation, weight=weight)
    return ef.quantize(model or chain(), data, config=config)


def rescaled(result, name_of_scale, factor):
    """The file with one scale edited. `name_of_scale` finds it in a `Graph`."""
    graph = Graph(result)
    (tensor,) = (t for t in graph.proto.graph.initializer if t.name == name_of_scale(graph))
    edited = numpy_helper.to_array(tensor) * np.float32(factor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(edited), tensor.name))
    return graph.proto


def debugged(model=None, data=IMAGES, options=None, **keywords):
    debugger = ef.QuantizationDebugger(model or chain(), data, options, **keywords)
    debugger.run()
    return debugger
