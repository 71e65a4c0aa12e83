"""One attention block in the forms that exporters give it, with uneven heads and channels."""

import numpy as np

from tests.support import model_from, normal

HEADS, CHANNELS = 2, 64
WIDTH = HEADS * CHANNELS
_PADDING = "u = Unsqueeze(mask, middle) hide = Sub(one, u) bias = Mul(hide, lowest)"
_SCORES = "scores = MatMul(q, k) scaled = Div(scores, eight)"
_MIXES = "mixes = MatMul(p, v)"
FORMS = {
    "plain": f"{_SCORES} p = Softmax(scaled) {_MIXES}",
    "padded": f"{_PADDING} {_SCORES} s = Add(scaled, bias) p = Softmax(s) {_MIXES}",
    "repeated mask": f"""{_PADDING} ut = Transpose<perm = [0, 1, 3, 2]>(u) nil = Mul(ut, zero)
        square = Add(bias, nil) {_SCORES} s = Add(square, scaled) p = Softmax(s) {_MIXES}""",
    "causal": f"""{_PADDING} ut = Transpose<perm = [0, 1, 3, 2]>(u) both = Mul(u, ut)
        lower = Trilu<upper = 0>(both) off = Sub(one, lower) square = Mul(off, lowest)
        {_SCORES} s = Add(scaled, square) p = Softmax(s) {_MIXES}""",
    "where": f"""u = Unsqueeze(mask, middle) hide = Equal(u, zero) {_SCORES}
        s = Where(hide, lowest, scaled) p = Softmax(s) {_MIXES}""",
    "guarded": f"""u = Unsqueeze(mask, middle) hide = Equal(u, zero) bias = Where(hide, minus, zero)
        {_SCORES} s = Add(scaled, bias) soft = Softmax(s) nan = IsNaN(soft)
        p = Where(nan, zero, soft) {_MIXES}""",
    "flattened": f"""{_SCORES} shape = Shape(scaled) flat = Flatten<axis = 3>(scaled)
        soft = Softmax(flat) p = Reshape(soft, shape) {_MIXES}""",
    "joined": f"""{_PADDING} qs = Shape<start = 2>(q) ks = Shape<start = 2>(k)
        t = Shape<start = 3>(k)
        q3s = Concat<axis = 0>(any, qs) k3s = Concat<axis = 0>(any, ks) q3 = Reshape(q, q3s)
        k3 = Reshape(k, k3s) v3 = Reshape(v, q3s) scores = MatMul(q3, k3)
        scaled = Div(scores, eight) four = Concat<axis = 0>(any, heads, t, t)
        three = Concat<axis = 0>(any, t, t) s4 = Reshape(scaled, four) s = Add(s4, bias)
        s3 = Reshape(s, three) p = Softmax<axis = 2>(s3) o3 = MatMul(p, v3) os = Shape(q)
        mixes = Reshape(o3, os)""",
    "heads first": """qh = Transpose<perm = [1, 0, 2, 3]>(q) kh = Transpose<perm = [1, 0, 2, 3]>(k)
        vh = Transpose<perm = [1, 0, 2, 3]>(v) qs = Shape<start = 2>(q) ks = Shape<start = 2>(k)
        q3s = Concat<axis = 0>(any, qs) k3s = Concat<axis = 0>(any, ks) q3 = Reshape(qh, q3s)
        k3 = Reshape(kh, k3s) v3 = Reshape(vh, q3s) scores = MatMul(q3, k3)
        scaled = Div(scores, eight) p = Softmax(scaled) o3 = MatMul(p, v3) os = Shape(qh)
        o4 = Reshape(o3, os) mixes = Transpose<perm = [1, 0, 2, 3]>(o4)""",
    "queries as values": f"{_SCORES} p = Softmax(scaled) mixes = MatMul(p, q)",
    "capped": f"{_SCORES} s = Tanh(scaled) wide = Mul(s, eight) p = Softmax(wide) {_MIXES}",
    "gated": f"""u = Unsqueeze(mask, middle) {_SCORES} soft = Softmax(scaled) p = Mul(soft, u)
        {_MIXES}""",
}


def attention(form="plain", sharpness=1.0, opset=17):
    """The keys and the values have large means, and the second head's values are far larger."""
    uneven = np.exp(normal(WIDTH, seed=9))
    loud = np.repeat(np.float32([1, 50]), CHANNELS)
    wq, wk, wv, wo = (normal(WIDTH, WIDTH, seed=seed, scale=WIDTH**-0.5) for seed in range(4))
    return model_from(
        f"""attention (float[N, T, {WIDTH}] x, float[N, T] mask)
            => (float[N, T, {WIDTH}] y, float[N, T, {WIDTH}] copy) {{
            copy = MatMul(x, same)
            q0 = MatMul(x, wq) q1 = Reshape(q0, split) q = Transpose<perm = [0, 2, 1, 3]>(q1)
            k0 = MatMul(x, wk) kb = Add(k0, bk) k1 = Reshape(kb, split)
            k = Transpose<perm = [0, 2, 3, 1]>(k1)
            v0 = MatMul(x, wv) vb = Add(v0, bv) v1 = Reshape(vb, split)
            v = Transpose<perm = [0, 2, 1, 3]>(v1)
            {FORMS[form]}
            turned = Transpose<perm = [0, 2, 1, 3]>(mixes) merged = Reshape(turned, join)
            y = MatMul(merged, wo)
        }}""",
        opset=opset,
        wq=wq * uneven * np.float32(sharpness),
        same=np.eye(WIDTH, dtype="f"),
        wk=wk / uneven,
        wv=wv * loud,
        wo=wo / loud[:, None],
        bk=normal(WIDTH, seed=5, scale=0.2 if form == "capped" else 20) / uneven,
        bv=normal(WIDTH, seed=6, scale=0.3) * loud,
        split=np.array([0, 0, HEADS, CHANNELS]),
        join=np.array([0, 0, WIDTH]),
        middle=np.array([1, 2]),
        any=np.array([-1]),
        heads=np.array([HEADS]),
        **{
            name: np.float32(value)
            for name, value in {
                "zero": 0,
                "one": 1,
                "eight": 8,
                "lowest": -1e30,
                "minus": -np.inf,
            }.items()
        },
    )


def tokens(count, length, seed=0, padding=None):
    """Samples that are shorter by an eighth in turn. `padding` is what fills the rest."""
    mask = np.arange(length) < length - np.arange(count)[:, None] % 4 * (length // 8)
    x = normal(count, length, WIDTH, seed=seed)
    x = x if padding is None else np.where(mask[..., None], x, x * padding)
    return {"x": x.astype(np.float32), "mask": mask.astype(np.float32)}
