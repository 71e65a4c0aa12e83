import pytest

from tests.training.frameworks import FRAMEWORKS


@pytest.fixture(scope="module", params=FRAMEWORKS)
def framework(request):
    return request.param()
