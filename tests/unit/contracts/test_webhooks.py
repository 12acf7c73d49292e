"""A queue's `webhook` in a file."""

import pytest

from apportion import clusterfile
from apportion.cluster import Queue, Webhook
from apportion.errors import BadInputError
from apportion.queues import terms, webhooks

URL = "https://hooks.example.org/s3cret"


def read(tmp_path, webhook):
    (tmp_path / "file.yaml").write_text(f"queues:\n- name: q\n  webhook: {webhook}\n")
    [queue] = clusterfile.load(tmp_path / "file.yaml").queues
    terms.of_queues({"q": queue})
    return queue


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (URL, Webhook(url=URL)),
        (f"{{URL: ' {URL} ', events: [], secret: ''}}", Webhook(url=URL)),
        (f"{{url: '{URL}', events: Failed}}", Webhook(url=URL, events=["failed"])),
        (
            f"{{url: '{URL}', events: [started, apportion.job.failed, ~]}}",
            Webhook(url=URL, events=["failed", "started"]),
        ),
        ("''", None),
        ("", None),
    ],
)
def test_the_ways_to_write_it(tmp_path, written, meant):
    queue = read(tmp_path, written)
    assert queue.webhook == meant
    assert "s3cret" not in repr(queue)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        *(
            (it, "expected an address such as")
            for it in ("s3cret.example.org", "ftp://s3cret", "http:///s3cret", "http://h:s3cret/", "http://h/s3cret x")
        ),
        (f"{URL}{'x' * 4000}", "at most 4000"),
        (f"['{URL}']", "expected a mapping"),
        (f"{{'{URL}': x}}", "expected a URL, or a mapping"),
        ("{secret: s3cret}", "url: this field is required"),
        (f"{{url: '{URL}', event: failed}}", "did you mean 'events'"),
        (f"{{url: '{URL}', events: [faild]}}", "unknown type of event; did you mean 'failed'"),
        (f"{{url: '{URL}', secret: whsec_s3cret!}}", "must be base64"),
        (f"{{url: '{URL}', secret: \"s3cret\\a\"}}", "control characters"),
    ],
)
def test_an_error_names_its_cause_and_quotes_no_credential(tmp_path, written, cause):
    with pytest.raises(BadInputError, match=cause) as raised:
        read(tmp_path, written)
    assert "s3cret" not in str(raised.value)


def test_a_hidden_one_needs_the_stored_one():
    queue = Queue(name="q", webhook={"url": URL, "secret": "s3cret"})
    hidden = Queue.model_validate_json(webhooks.hidden(queue).to_json())
    assert webhooks.filled_in(hidden, {"q": queue}) == queue
    for stored in {}, {"q": Queue(name="q")}, {"q": Queue(name="q", webhook=URL)}:
        with pytest.raises(BadInputError, match="hides its webhook"):
            webhooks.filled_in(hidden, stored)
