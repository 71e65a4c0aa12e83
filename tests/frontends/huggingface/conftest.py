import functools

import pytest

import eightfold as ef


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The folder of a tiny float model, by its kind."""
    from tests.support.pretrained import saved

    return functools.cache(lambda kind: saved(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def loaded(folders):
    """An opened model, which keeps its export for the next test."""
    from eightfold.cli.options import load_model

    return functools.cache(lambda kind: load_model(folders(kind), trust=False))


@pytest.fixture(scope="session")
def quantized(loaded, tmp_path_factory):
    """The result of quantizing a model with no data, and its folder."""

    @functools.cache
    def make(kind):
        result, folder = ef.quantize(loaded(kind)), tmp_path_factory.mktemp("int8") / kind
        result.save(folder)
        return result, folder

    return make
