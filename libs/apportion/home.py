"""Where `apportion up` keeps its data, and how the other commands find the cluster."""

import os
import re
from pathlib import Path

from apportion.errors import UnavailableError

NATS_URL_VARIABLE = "APPORTION_NATS_URL"
DATABASE_URL_VARIABLE = "APPORTION_DATABASE_URL"
NATS_URL_FILE = "nats.url"
DATABASE_URL_FILE = "database.url"


def home() -> Path:
    return Path(os.environ.get("APPORTION_HOME") or "~/.apportion").expanduser().absolute()


def nats_url() -> str:
    return _url(NATS_URL_VARIABLE, NATS_URL_FILE)


def database_url() -> str:
    return _url(DATABASE_URL_VARIABLE, DATABASE_URL_FILE)


def without_credentials(url: str) -> str:
    return url.rpartition("@")[2].partition("?")[0]


def each_server(url: str) -> list[str]:
    """One URL for each server. A NATS URL may name several, as in `tls://USER:PASSWORD@a:4222,b:4222`."""
    _, before, hosts, after = re.split(r"^(.*@|.*?://|)([^?]*)", url)
    return [f"{before}{host.strip()}{after}" for host in hosts.split(",") if host.strip()] or [url]


def _url(variable: str, file: str) -> str:
    try:
        return os.environ.get(variable, "").strip() or (home() / file).read_text().strip()
    except OSError as error:
        raise UnavailableError(
            f"no connection: cannot read {home() / file} ({error.strerror}). "
            f"Start a cluster with `apportion up`, or set {variable}."
        ) from None
