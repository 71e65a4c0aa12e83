"""Small models for the targets that run everything in integers, each with its data."""

import numpy as np

import eightfold as ef
from tests.support import model_from, normal

WIDE = ef.quanters.Auto(bits=16)


def chain(step, opset=17):
    """One operator on `a`, between two convolutions whose weights 8 bits hold exactly."""
    model = model_from(
        f"g (float[N, 8, 6, 6] x) => (y) {{ a = Conv(x, w)  b = {step}  y = Conv(b, w) }}",
        opset,
        w=np.sign(normal(8, 8, 1, 1)) / 3,
        slopes=normal(8, 1, 1, scale=0.3),
    )
    model.graph.output[0].type.tensor_type.elem_type = 1
    return model, normal(8, 8, 6, 6)


def transformer():
    """One causal block, with a LayerNorm before each half, and GELU written with Erf."""
    weights = {name: normal(32, 32, seed=at, scale=0.18) for at, name in enumerate("ABCDEF")}
    model = model_from(
        """g (float[N, 8, 32] x) => (float[N, 8, 32] y) {
            n = LayerNormalization(x, gain, shift)
            q = MatMul(n, A)  k = MatMul(n, B)  v = MatMul(n, C)
            turned = Transpose<perm = [0, 2, 1]>(k)
            products = MatMul(q, turned)  scores = Mul(products, factor)
            masked = Add(scores, causal)  p = Softmax(masked)
            mixed = MatMul(p, v)  out = MatMul(mixed, D)  first = Add(x, out)
            m = LayerNormalization(first, gain, shift)  up = MatMul(m, E)
            inner = Div(up, root)  curve = Erf(inner)  gate = Add(curve, one)
            gated = Mul(up, gate)  gelu = Mul(gated, half)
            down = MatMul(gelu, F)  y = Add(first, down)
        }""",
        **weights,
        gain=1 + normal(32, scale=0.1),
        shift=normal(32, seed=1, scale=0.1),
        causal=np.triu(np.full((8, 8), np.finfo("f").min), 1),
        **{
            k: np.float32(x)
            for k, x in {"factor": 0.18, "root": 2**0.5, "one": 1, "half": 0.5}.items()
        },
    )
    return model, normal(32, 8, 32)


def delicate():
    """Its answer is a small difference between inputs that rise and fall together."""
    model = model_from(
        """g (float[N, 16, 2, 2] x) => (float[N, 16, 2, 2] y) {
            differences = Conv(x, pairs)  kept = Relu(differences)  y = Conv(kept, mixes) }""",
        pairs=np.kron(np.eye(8), [[1, -1]]).astype("f")[..., None, None],
        mixes=np.sign(normal(16, 8, 1, 1)),
    )
    return model, normal(32, 16, 2, 2, seed=1) + 100 * normal(32, 1, 2, 2, seed=2)
