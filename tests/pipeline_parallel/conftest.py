import pytest

from tests.conftest import WORLD


@pytest.fixture
def group(make_mesh):
    return make_mesh(pp=WORLD).pp
