"""The services of docker-compose.yml, with each variable at its default. `OURS` are those that run our image."""

import json
import re

import yaml

from tests.support.paths import ROOT

FILE = ROOT / "docker-compose.yml"
_WRITTEN = json.dumps(yaml.safe_load(FILE.read_text())["services"])
SERVICES = json.loads(re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", _WRITTEN))
OURS = [name for name, service in SERVICES.items() if service["image"].partition(":")[0] == "apportion"]


def mounts(name):
    """The source, the target and the read-only flag of each of a service's volumes."""
    parts = (f"{it}:".split(":") for it in SERVICES[name].get("volumes", ()))
    return [(source, target, "ro" in options.split(",")) for source, target, options, *_ in parts]
