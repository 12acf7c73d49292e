from tests.support.audit.fixtures import example, hostile  # noqa: F401
