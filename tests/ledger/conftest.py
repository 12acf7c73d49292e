import pytest

from tests.ledger.rig import Rig


@pytest.fixture
async def rig(database_url):
    async with Rig.open() as rig:
        yield rig
