"""Small networks, one for each shape that placement must get right. All take (N, 8, 8, 8)."""

import numpy as np

from tests.support import model_from, normal

X = normal(24, 8, 8, 8)
POINTWISE = (8, 8, 1, 1)


def network(body, outputs="float[N, ?, ?, ?] y", opset=17, **weights):
    """Each name in `body` from `w0` to `w9` that has no weights given is a 1x1 kernel."""
    kernels = {f"w{i}": POINTWISE for i in range(10) if f"w{i}" in body}
    text = f"net (float[N, 8, 8, 8] x) => ({outputs}) {{ {body} }}"
    return model_from(text, opset, **kernels | weights)


def residual():
    """An identity shortcut, then a projection whose branch ends in a ReLU."""
    return network("""
        stem = Conv(x, w0)
        r0 = Relu(stem)
        a = Conv(r0, w1)
        identity = Add(r0, a)
        r1 = Relu(identity)
        b = Conv(r1, w2)
        rb = Relu(b)
        short = Conv(r1, w3)
        projection = Add(rb, short)
        r2 = Relu(projection)
        y = Conv(r2, w4)""")


def preactivation():
    statistics = {
        name: np.full(8, value, np.float32) for name, value in {"one": 1, "z": 0.1}.items()
    }
    return network(
        """
        stem = Conv(x, w0)
        bn1 = BatchNormalization(stem, one, z, z, one)
        r1 = Relu(bn1)
        a = Conv(r1, w1)
        add1 = Add(stem, a)
        bn2 = BatchNormalization(add1, one, z, z, one)
        r2 = Relu(bn2)
        b = Conv(r2, w2)
        add2 = Add(b, add1)
        bn3 = BatchNormalization(add2, one, z, z, one)
        r3 = Relu(bn3)
        y = Conv(r3, w3)""",
        **statistics,
    )


def pooling():
    return network(
        """
        stem = Conv(x, w0)
        r0 = Relu(stem)
        largest = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r0)
        a = Conv(largest, w1)
        mean = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(a)
        flat = Flatten(mean)
        y = Gemm(flat, w2)""",
        "float[N, 10] y",
        w2=(32, 10),
    )


def branches():
    """Three branches of unlike ranges, one of them read twice, joined before a Flatten."""
    return network(
        """
        stem = Conv(x, w0)
        r0 = Relu(stem)
        a = Conv(r0, w1)
        b = Conv(r0, w2)
        rb = Relu(b)
        joined = Concat<axis = 1>(a, rb, r0)
        flat = Flatten(joined)
        y = Gemm(flat, w3)""",
        "float[N, 10] y",
        w2=normal(*POINTWISE, seed=9),
        w3=(1536, 10),
    )


def squeeze_excite(pool="GlobalAveragePool", gate="Sigmoid"):
    return network(f"""
        stem = Conv(x, w0)
        sigmoid = Sigmoid(stem)
        silu = Mul(stem, sigmoid)
        squeeze = {pool}(silu)
        reduce = Conv(squeeze, w1)
        r = Relu(reduce)
        expand = Conv(r, w2)
        gate = {gate}(expand)
        excite = Mul(silu, gate)
        y = Conv(excite, w3)""")


def pyramid():
    """A coarse map is enlarged and added to a finer one."""
    return network(
        """
        coarse = Conv<strides = [2, 2]>(x, w0)
        up = Resize<mode = "nearest">(coarse, , scales)
        lateral = Conv(x, w1)
        merged = Add(up, lateral)
        y = Conv(merged, w2)""",
        w0=(8, 8, 2, 2),
        scales=np.float32([1, 1, 2, 2]),
    )


def upsampling(channels=5, groups=1):
    """The transposed kernel's output channels differ 30-fold, so a wrong axis shows."""
    width = channels // groups
    kernel = normal(8, width, 2, 2) * np.geomspace(0.1, 3, width, dtype="f")[:, None, None]
    return network(
        f"""
        stem = Conv(x, w0)
        up = ConvTranspose<strides = [2, 2], group = {groups}>(stem, w1)
        r = Relu(up)
        y = Conv(r, w2)""",
        w1=kernel,
        w2=(8, channels, 1, 1),
    )


def detector():
    """Boxes from 0 to 640 in the first 8 channels, and scores from 0 to 1 in the rest."""
    return network(
        """
        raw = Conv(x, w0)
        unit = Sigmoid(raw)
        boxes = Mul(unit, size)
        logits = Conv(x, w1)
        scores = Sigmoid(logits)
        y = Concat<axis = 1>(boxes, scores)""",
        size=np.float32(640),
    )


def chain(depth):
    blocks = (f"c{i} = Conv(t{i}, w0) t{i + 1} = Add(c{i}, t{i})" for i in range(depth))
    body = f"t0 = Conv(x, w0) {' '.join(blocks)} y = Conv(t{depth}, w0)"
    return network(body, w0=normal(*POINTWISE, scale=0.01))


ALL = (residual, preactivation, pooling, branches, squeeze_excite, pyramid, upsampling)
