from tests.support.audit.fixtures import example, hostile  # noqa: F401
from tests.support.audit.kai_fixtures import read  # noqa: F401
