import subprocess

from tests.support.monitoring_files import ALERT_CASES, INFRA


def test_promtool_accepts_the_configuration_and_the_alerts_pass_their_cases():
    for arguments in (["check", "config", INFRA / "prometheus" / "prometheus.yml"], ["test", "rules", ALERT_CASES]):
        done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
