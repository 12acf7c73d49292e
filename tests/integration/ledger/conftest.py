import pytest

from tests.support.ledger_rig import Rig


@pytest.fixture
async def rig(database_url):
    async with Rig.open() as rig:
        yield rig
