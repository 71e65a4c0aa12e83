import pytest

from tests.frontends.eager.networks import in_paddle, in_torch


@pytest.fixture(scope="module", params=[in_torch, in_paddle], ids=["torch", "paddle"])
def nn(request):
    return request.param()
