"""Small models with the faults that refinement mends, and ways to measure them."""

import numpy as np

import eightfold as ef
from tests.support import model_from, normal, run, sqnr

WIDTH = 32
OUTLIERS = np.where(np.arange(WIDTH) % 16 == 3, 60, 1).astype(np.float32)

NORMS = {
    "operator": "norm = LayerNormalization(x, gamma, beta)",
    "decomposed": """
        mean = ReduceMean<axes = [-1]>(x)
        centred = Sub(x, mean)
        square = Mul(centred, centred)
        variance = ReduceMean<axes = [-1]>(square)
        deviation = Sqrt(variance)
        unit = Div(centred, deviation)
        scaled = Mul(unit, gamma)
        norm = Add(scaled, beta)""",
}


def block(norm="operator", residual="x", ending="y = Identity(sum)", shape="N, T, 32"):
    """A feed-forward block whose normalization makes outlier channels. Its layers: up and down."""
    return model_from(
        f"""block (float[N, T, 32] x) => (float[{shape}] y) {{
            {NORMS[norm]}
            up = MatMul(norm, w1)
            biased = Add(up, b1)
            relu = Relu(biased)
            down = MatMul(relu, w2)
            shifted = Add(b2, down)
            damped = Mul({residual}, small)
            sum = Add(shifted, damped)
            {ending}
        }}""",
        gamma=OUTLIERS,
        beta=normal(WIDTH, scale=0.1),
        w1=normal(WIDTH, 48, seed=1, scale=0.2) / OUTLIERS[:, None],
        b1=(48,),
        w2=(48, WIDTH),
        b2=(WIDTH,),
        small=np.float32(0.01),
    )


def tokens(count=32, length=12, seed=0):
    return normal(count, length, WIDTH, seed=seed)


def two_convolutions(gains, between="Relu(conv1)", groups=1):
    """The same function for any positive `gains` on the 16 channels between its layers."""
    second = normal(16, 16 // groups, 3, 3, seed=2, scale=0.2)
    undone = np.repeat(gains.reshape(groups, -1), 16 // groups, axis=0)
    return model_from(
        f"""net (float[N, 8, 12, 12] x) => (float[N, 16, H, W] conv2) {{
            conv1 = Conv(x, w1, b1)
            relu = Relu(conv1)
            between = {between}
            conv2 = Conv<group = {groups}>(between, w2)
        }}""",
        w1=normal(16, 8, 3, 3, seed=1, scale=0.1) * gains[:, None, None, None],
        b1=normal(16, scale=0.1) * gains,
        w2=second / undone[:, :, None, None],
        zero=np.float32(0),
        six=np.float32(6),
    )


def smooth_images(*shape, seed=0):
    """Noise whose neighbouring pixels are alike, as in photos."""
    noise = normal(*shape, seed=seed).cumsum(axis=-1).cumsum(axis=-2)
    return noise / noise.std()


def fidelity(model, calibration, test, **settings):
    result = ef.quantize(model, calibration, config=ef.QuantConfig(**settings, repair=False))
    return sqnr(run(model, test), run(result, test))
