import pytest


@pytest.fixture(params=["full", "watch"])
def level(request):
    return request.param
