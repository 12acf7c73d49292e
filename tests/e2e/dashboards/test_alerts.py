import subprocess

import yaml

from tests.e2e.dashboards.pipeline import INFRA, RULES

CASES = INFRA / "prometheus" / "alerts.test.yml"


def test_promtool_accepts_the_configuration_and_the_alerts_pass_their_cases():
    for arguments in (["check", "config", INFRA / "prometheus" / "prometheus.yml"], ["test", "rules", CASES]):
        done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_has_a_case_that_fires_and_one_that_does_not_and_is_in_the_manual():
    alerts = {rule["alert"] for rule in RULES if "alert" in rule}
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    assert {it["alertname"] for it in cases if "exp_alerts" in it} == alerts
    assert {it["alertname"] for it in cases if "exp_alerts" not in it} == alerts
    manual = (INFRA.parent / "docs" / "dashboards.md").read_text()
    assert [name for name in alerts if f"`{name}`" not in manual] == []
