from tests.support.audit.kai_fixtures import read  # noqa: F401
