"""Convolutions whose channels have unlike sizes, with each kind of operator between them."""

import numpy as np

from tests.support import model_from, normal

SIZES = np.geomspace(0.02, 1, 16, dtype="f")
PADS = "<pads = [1, 1, 1, 1]>"


def uneven(body, outputs="y"):
    """`make` and `again` write channels of unlike sizes, and `read` and `head` even them out."""
    rows, columns = SIZES.reshape(-1, 1, 1, 1), SIZES.reshape(1, -1, 1, 1)
    return model_from(
        f"m (float[N, 8, 12, 12] x) => ({outputs}) {{ c = Conv{PADS}(x, make)  {body} }}",
        opset=20,
        make=normal(16, 8, 3, 3, seed=1, scale=0.2) * rows,
        again=normal(16, 16, 1, 1, seed=2, scale=0.2) * rows,
        read=normal(16, 16, 1, 1, seed=3, scale=0.2) / columns,
        head=normal(16, 16, 1, 1, seed=4, scale=0.2) / columns,
        single=(1, 8, 1, 1),
        ones=np.ones(16, "f"),
        zeros=np.zeros(16, "f"),
    )


RESIDUAL = """r = Relu(c)  p = MaxPool<kernel_shape = [2, 2]>(r)  i = Conv(p, read)  j = Relu(i)
    k = Conv(j, again)  s = Add(k, p)  t = Relu(s)  y = Conv(t, head)"""
STREAMS = {
    "residual": RESIDUAL,
    "hard-swish": "a = HardSwish(c)  y = Conv(a, head)",
    "SiLU": "g = Sigmoid(c)  a = Mul(c, g)  y = Conv(a, head)",
    "a normalization": "y = InstanceNormalization(c, ones, zeros)",
    "GELU": "a = Gelu(c)  y = Conv(a, head)",
}
