"""Outside the tested versions of Keras, a self-test decides."""

import keras
import pytest

import eightfold as ef
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.registry import OPERATIONS
from eightfold.frontends.keras.versions import checked_frontend
from tests.support.keras_models import exported, functional

pytestmark = pytest.mark.keras


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.99.0")
    checked_frontend.cache_clear()
    yield functional(keras.layers.Dense(2), (3,))
    checked_frontend.cache_clear()


@pytest.mark.slow
def test_an_untested_version_that_passes_works(model):
    assert [node.op_type for node in exported(model).graph.node] == ["Gemm"]


@pytest.mark.parametrize("change", ["private name", "meaning"])
def test_one_that_fails_is_refused_with_the_versions_that_work(model, monkeypatch, change):
    if change == "meaning":
        monkeypatch.setitem(OPERATIONS, "relu", lambda x: x)
    else:
        monkeypatch.delattr(internals, "training_flag")
    with pytest.raises(ef.MissingExtraError, match=r"3\.11 to 3\.16.*3\.99.*keras>=3\.11,<3\.17"):
        exported(model)
