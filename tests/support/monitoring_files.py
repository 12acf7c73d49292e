"""The shipped dashboards, alert rules and Collector settings, parsed."""

import json

import yaml

from tests.support.paths import ROOT

INFRA = ROOT / "infra"
COLLECTOR = yaml.safe_load((INFRA / "collector.yaml").read_text())
_GROUPS = yaml.safe_load((INFRA / "prometheus" / "alerts.yml").read_text())["groups"]
RULES = [rule for group in _GROUPS for rule in group["rules"]]
ALERT_CASES = INFRA / "prometheus" / "alerts.test.yml"
BOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((INFRA / "grafana" / "dashboards").glob("*.json"))}
PANELS = {panel["title"]: panel for board in BOARDS.values() for panel in board["panels"]}
QUERIES = {title: panel["targets"] for title, panel in PANELS.items() if panel["datasource"]["type"] == "prometheus"}
VARIABLES = [variable for board in BOARDS.values() for variable in board["templating"]["list"]]
