"""A damaged Keras file gives an error that names it."""

import zipfile

import h5py
import keras
import pytest
from keras import layers as L

import eightfold as ef
from tests.support.keras_models import exported, numpy

pytestmark = [pytest.mark.keras, pytest.mark.slow]


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((6, 6, 3)), L.Conv2D(17, 3), L.MaxPooling2D(4)])


@pytest.mark.parametrize("is_qat", [False, True])
def test_a_flipped_bit_in_the_weights(model, is_qat, tmp_path):
    path = tmp_path / "model.keras"
    (ef.prepare_qat(model) if is_qat else model).save(path)
    stored = bytearray(path.read_bytes())
    stored[stored.index(numpy(model.weights[0]).tobytes()) + 3] ^= 0x80
    path.write_bytes(stored)
    with pytest.raises(ef.ModelError, match=r"model\.keras: its model\.weights\.h5 is damaged"):
        (ef.load_qat if is_qat else exported)(path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"filters": 17', '"filters": 1000000000', "weights of shape"),
        ("6, 6, 3]", "6000000, 6000000, 3]", "impossible shape"),
        ('"pool_size": [4, 4]', '"pool_size": [4, 400]', ""),
    ],
)
def test_a_config_with_huge_sizes(model, old, new, cause, tmp_path):
    model.save(tmp_path / "whole.keras")
    path = tmp_path / "bad.keras"
    with zipfile.ZipFile(tmp_path / "whole.keras") as whole, zipfile.ZipFile(path, "w") as bad:
        for name in whole.namelist():
            bad.writestr(name, whole.read(name).replace(old.encode(), new.encode()))
    with pytest.raises(ef.ModelError, match=rf"bad\.keras.*{cause}"):
        exported(path)


def test_an_hdf5_file_with_weights_far_larger_than_itself(model, tmp_path):
    model.save(path := tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        file.create_dataset("model_weights/huge", (2**20, 2**20), "float32")
    with pytest.raises(ef.ModelError, match=r"model\.h5: it is damaged"):
        exported(path)
