import json

import pytest

from tests.support.audit.clusters import ADMINS_EXAMPLE

HOSTILE = [
    "<script>document.title='owned'</script>",
    '"><img src=x onerror=alert(1)>',
    "a|b [link](http://127.0.0.1/) **bold** `code`",
    "red\x1b[31m\nnext \u202eline {starved} {{ 7 * 7 }}",
    "w" * 250,
]


@pytest.fixture
def example(tmp_path):
    (file := tmp_path / "example.json").write_text(json.dumps(ADMINS_EXAMPLE))
    return file


@pytest.fixture
def hostile(tmp_path):
    """KAI's names are free text. These queues are in turn starved and borrowing."""
    items = [
        {
            "apiVersion": "scheduling.run.ai/v2",
            "kind": "Queue",
            "metadata": {"name": name.replace("\x1b", "").replace("\n", "")},
            "spec": {
                "displayName": name[::-1] + name,
                "resources": {"gpu": {"quota": 4, "limit": -1, "overQuotaWeight": 1}},
            },
            "status": {"allocated": {"nvidia.com/gpu": "7" if n % 2 else "1"}, "requested": {"nvidia.com/gpu": "8"}},
        }
        for n, name in enumerate(HOSTILE)
    ]
    (file := tmp_path / "queues.json").write_text(json.dumps({"kind": "List", "items": items}))
    return file
