"""A layer of attention with a padding mask, and padded data for it."""

import numpy as np

from tests.support import model_from, normal

REAL = np.arange(6) < np.array([[5], [2], [3], [4]])
CONSTANTS = {
    "w": (8, 8),
    "one": np.float32(1),
    "zero": np.float32(0),
    "low": np.float32(-1e4),
    "middle": np.array([1]),
    "last": np.array([2]),
}


def tokens(real, seed=0):
    """Within 1 of zero at tokens, and 50 at padding."""
    return np.where(real[..., None], normal(*real.shape, 8, seed=seed).clip(-1, 1), np.float32(50))


def attention(mask, masking, end="y = MatMul(p, v)"):
    return model_from(
        f"""m (float[N, T, 8] x, {mask}) => (float[N, T, 8] y) {{
            v = MatMul(x, w)  k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, k)
            {masking}  p = Softmax(masked)  {end}
        }}""",
        **CONSTANTS,
    )
