import io

import pytest

from torchsan import logs


@pytest.fixture
def explain():
    """The report for a log that is given as text or bytes."""
    return lambda log: logs.read(io.BytesIO(log if isinstance(log, bytes) else log.encode()))
