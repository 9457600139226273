import pytest

from unweight.bundle.presets import PURPOSES


@pytest.fixture(params=PURPOSES)
def purpose(request):
    """Here, archives too."""
    return request.param
