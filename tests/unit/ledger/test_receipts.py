import pytest

from apportion.messages import Difference, Receipt, Result
from apportion_ledger.machine.receipts import PlainResult, receipt


@pytest.mark.parametrize("warnings", [[], ['job "é" asks for too much']])
def test_a_receipt_is_the_json_of_the_public_model(warnings):
    values = [Difference(field="resources.gpu.quota", old=None, new=0.5), Difference(field="parent", old="a", new=2)]
    edit = Result(kind="queue", name="q", effect="updated", changed=["resources", "parent"], values=values)
    public = Receipt(results=[edit, Result(kind="job", name="j", effect="created")], warnings=warnings)
    assert receipt([edit, PlainResult("job", "j", "created")], warnings).decode() == public.model_dump_json()
