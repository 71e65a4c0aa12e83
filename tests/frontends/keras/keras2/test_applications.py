"""The applications of `tf_keras` get the placement that their Keras 3 twins get."""

from collections import Counter

import keras as keras3
import numpy as np
import pytest

import eightfold as ef
from tests.support.packages import need

pytestmark = pytest.mark.extras
keras = need("tf_keras")


@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2", "EfficientNetB0"])
def test_the_placement_is_that_of_keras_3(name):
    def placement(framework):
        framework.backend.clear_session()  # Both then give their unnamed layers the same names.
        model = getattr(framework.applications, name)(weights=None, input_shape=(32, 32, 3))
        plan = ef.quantize(model, images, config=config).plan
        return Counter((x.name, x.op_type, x.status) for x in plan.layers), len(plan.sites)

    images = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("f")
    config = ef.QuantConfig(effort="fast", repair=False)
    assert placement(keras) == placement(keras3)
