import itertools
from pathlib import Path

import pytest

from apportion_audit.sources.files import read_survey


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The survey of these texts, bytes or paths. The files' names say nothing of what is in them."""
    monkeypatch.setenv("no_proxy", "*")
    numbers = itertools.count()

    def saved(content):
        if isinstance(content, Path):
            return str(content)
        path = tmp_path / f"input-{next(numbers)}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return lambda *contents, **options: read_survey([saved(each) for each in contents], **options)
