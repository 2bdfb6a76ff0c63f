import pytest

from tests.support.reciter import add_reciter


@pytest.fixture
async def reciter(cluster):
    return await add_reciter(cluster)
