import pytest

from tests.integration.daily.lab import Lab
from tests.support.ledger_rig import Rig


@pytest.fixture
async def lab(database_url):
    async with Rig.open() as rig:
        yield await Lab(rig).start()
