"""The ways in which exporters spell an activation between two convolutions."""

import numpy as np

from tests.support import model_from, normal

CONSTANTS = {"zero": 0, "one": 1, "half": 0.5, "three": 3, "six": 6, "sixth": 1 / 6, "root": 2**0.5}
# Each goes from `c` to `a`.
IN_INTEGERS = {
    "HardSwish": "a = HardSwish(c)",
    "PyTorch's hard-swish": "s = HardSigmoid<alpha = 0.16666667>(c)  a = Mul(c, s)",
    "Paddle's": "p = Add(c, three)  q = Clip(p, zero, six)  m = Mul(c, q)  a = Div(m, six)",
    "TensorFlow's": "p = Add(three, c)  q = Clip(p, zero, six)  m = Mul(q, sixth)  a = Mul(m, c)",
    "hard-swish by Min": "p = Add(c, three)  r = Relu(p)  q = Min(r, six)  m = Div(q, six)  "
    "a = Mul(c, m)",
    "hard-swish and a scale": "h = HardSwish(c)  m = Mul(half, h)  a = Add(m, one)",
    "SiLU": "s = Sigmoid(c)  a = Mul(c, s)",
    "PRelu": "a = PRelu(c, slopes)",
    "a steep PRelu": "a = PRelu(c, steep)",
    "a PRelu with one slope": "a = PRelu(c, half)",
    "Keras's PReLU": "r = Relu(c)  n = Neg(c)  b = Relu(n)  m = Mul(b, slopes)  a = Sub(r, m)",
    "a line": "r = Relu(c)  m = Div(r, six)  a = Sub(m, half)",
    "a line for each channel": "r = Relu(c)  m = Mul(r, steep)  a = Add(m, slopes)",
    "a gain of one": "r = Relu(c)  m = Mul(r, one)  a = Add(m, zero)",
}
NEAR_MISSES = {
    "another offset": "p = Add(c, one)  q = Clip(p, zero, six)  m = Mul(c, q)  a = Div(m, six)",
    "no ceiling": "p = Add(c, three)  q = Relu(p)  m = Mul(c, q)  a = Div(m, six)",
    "slopes along the width": "a = PRelu(c, by_column)",
    "a gate that is read twice": "p = Add(c, three)  q = Clip(p, zero, six)  m = Mul(c, q)  "
    "d = Div(m, six)  a = Add(d, q)",
    "GELU": "d = Div(c, root)  e = Erf(d)  p = Add(e, one)  m = Mul(c, p)  a = Mul(m, half)",
}


def between_convolutions(activation, pads=0):
    return model_from(
        f"""m (float[N, 16, 12, 12] x) => (y) {{
            c = Conv(x, w0, b0)  {activation}  y = Conv<pads = {[pads] * 4}>(a, w1)
        }}""",
        w0=(12, 16, 1, 1),
        b0=(12,),
        w1=(16, 12, 3, 3),
        slopes=normal(12, 1, 1, scale=0.2),
        steep=1 + normal(12, 1, 1, scale=0.3),
        by_column=normal(12, scale=0.2),
        **{name: np.float32(value) for name, value in CONSTANTS.items()},
    )
