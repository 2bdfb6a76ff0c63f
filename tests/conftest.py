from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.cluster import running_cluster
from tests.support.models import SMOL, downloaded

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smol_folder() -> Path:
    """SmolLM2-135M-Instruct, downloaded once."""
    return downloaded(SMOL)


@pytest.fixture
async def cluster():
    """A real controller and gateway in this process, for scripted workers to join."""
    async with running_cluster() as cluster:
        yield cluster
