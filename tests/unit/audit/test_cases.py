"""The outside cases, judged by their own checker's reading of the JSON."""

import json
import runpy


def test_every_case_comes_out_as_expected(shared, call, tmp_path):
    folder, file = shared / "cases", tmp_path / "cluster.json"
    readers = runpy.run_path(folder / "check_audit.py")["FINDINGS"]
    cases = list(map(json.loads, (folder / "audit.jsonl").read_text().splitlines()))
    found = {}
    for case in cases:
        file.write_text(json.dumps(case.get("cluster")))
        files = [folder / name for name in case.get("files", [])] or [file]
        report = json.loads(call("audit", "--from", *files, "--output", "json").out)
        found[case["id"]] = {key: readers[key](report) for key in case["expect"]}
    assert found == {case["id"]: case["expect"] for case in cases} != {}
