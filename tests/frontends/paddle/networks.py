"""Small detectors and a recogniser. As a script, it saves them in the folder that it is given."""

import sys

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec

ops = paddle.vision.ops
IMAGE, SIZE = InputSpec([None, 3, None, None], name="image"), InputSpec([None, 2], "int32", "size")


def multiclass_nms(boxes, scores):
    """Only PaddleDetection has a function for this operator."""
    settings = {"score_threshold": 0.3, "nms_top_k": 100, "keep_top_k": 20, "nms_threshold": 0.3}
    settings |= {"normalized": True, "nms_eta": 1.0, "background_label": -1}
    if paddle.framework.in_dynamic_or_pir_mode():
        rows, _, counts = paddle._C_ops.multiclass_nms3(boxes, scores, None, *settings.values())
        return rows, counts
    helper = paddle.base.layer_helper.LayerHelper("multiclass_nms3")
    types = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    outputs = {name: helper.create_variable_for_type_inference(x) for name, x in types.items()}
    inputs = {"BBoxes": boxes, "Scores": scores}
    helper.append_op(type="multiclass_nms3", inputs=inputs, outputs=outputs, attrs=settings)
    return outputs["Out"], outputs["NmsRoisNum"]


def matrix_nms(boxes, scores):
    return ops.matrix_nms(boxes, scores, 0.3, 0.3, 100, 20, background_label=-1)[:2]


class Detector(nn.Layer):
    """Finds each bright cell of 8 pixels with two anchors. Its colour is the class."""

    def __init__(self, suppress):
        super().__init__()
        paddle.seed(0)
        self.body, self.head = nn.Conv2D(3, 24, 8, 8), nn.Conv2D(24, 16, 1)
        self.suppress = suppress
        means = np.tile(np.eye(3), (8, 1))[..., None, None] / 64
        self.body.weight.set_value(np.float32(means + self.body.weight.numpy() / 50))
        anchor = np.r_[np.zeros((4, 3)), np.ones((1, 3)), np.eye(3)]
        weight = np.tile(anchor, (2, 8))[..., None, None] + self.head.weight.numpy() / 10
        self.head.weight.set_value(np.float32(weight))
        self.head.bias.set_value(np.float32([0] * 4 + [-4] * 4 + [0] * 4 + [-5] * 4))

    def forward(self, image, size):
        x = self.head(nn.functional.relu(self.body(image)))
        boxes, scores = ops.yolo_box(x, size, [8, 8, 9, 9], 3, 0.01, 8)
        return self.suppress(boxes, scores.transpose([0, 2, 1]))


def scenes(count, cells, seed):
    """Feeds for a `Detector`, with two bright cells in each image but the first."""
    random = np.random.default_rng(seed)
    images = np.zeros((count, 3, cells * cells))
    for image in images[1:]:
        places = random.choice(cells * cells, 2, replace=False)
        image[random.integers(0, 3, 2), places] = random.uniform(0.85, 1, 2)
    images = images.reshape(count, 3, cells, cells).repeat(8, 2).repeat(8, 3)
    images += random.normal(0, 0.05, images.shape)
    return {"image": np.float32(images), "size": np.full((count, 2), 8 * cells, "int32")}


class Recogniser(nn.Layer):
    """A CRNN, for images of 8 rows."""

    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.conv = nn.Conv2D(3, 32, (8, 4), (8, 2))
        self.lstm, self.head = nn.LSTM(32, 24, 2, "bidirect"), nn.Linear(48, 11)

    def forward(self, image):
        x = nn.functional.relu(self.conv(image)).squeeze(2).transpose([0, 2, 1])
        return self.head(self.lstm(x)[0])


class Unusual(nn.Layer):
    """Ends in operators that have no lowering, which read an early tensor and the input too."""

    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.first, self.second = nn.Conv2D(3, 16, 1), nn.Conv2D(16, 16, 1)
        self.last = nn.Conv2D(16, 3, 1)

    def forward(self, image):
        early = nn.functional.relu(self.first(image))
        x, y = self.second(early).split(2, 1)
        late = self.last(paddle.concat([paddle.lgamma(nn.functional.relu(x) + 1), y], 1) + early)
        return nn.functional.unfold(late + image, 2)


def save_all(folder):
    models = {
        "detector": (Detector(multiclass_nms), [IMAGE, SIZE]),
        "matrix": (Detector(matrix_nms), [IMAGE, SIZE]),
        "recogniser": (Recogniser(), [InputSpec([None, 3, 8, None], name="image")]),
        "unusual": (Unusual(), [InputSpec([None, 3, 8, 8], name="image")]),
    }
    if not paddle.framework.use_pir_api():  # Paddle 3 fails to save an empty buffer the old way.
        state = models["recogniser"][0].lstm._dropout_state
        state.get_tensor().set(np.zeros(1, np.uint8), paddle.CPUPlace())
    for name, (layer, specs) in models.items():
        layer.eval()
        paddle.jit.save(layer, f"{folder}/{name}", specs)


if __name__ == "__main__":
    save_all(sys.argv[1])
