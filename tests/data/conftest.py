import pytest

from hf_camib.messages import logger


@pytest.fixture
def said(caplog):
    """What the library tells its user; its logger does not propagate to pytest's."""
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
