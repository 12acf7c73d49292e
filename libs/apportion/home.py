"""Where `apportion up` keeps its data, and how the other commands find the cluster."""

import codecs
import os
import re
from contextlib import suppress
from pathlib import Path

from apportion.errors import UnavailableError

NATS_URL_VARIABLE = "APPORTION_NATS_URL"
DATABASE_URL_VARIABLE = "APPORTION_DATABASE_URL"
NATS_URL_FILE = "nats.url"
DATABASE_URL_FILE = "database.url"


def home() -> Path:
    return Path(os.environ.get("APPORTION_HOME") or "~/.apportion").expanduser().absolute()


def login_file() -> Path:
    """Where `apportion login` keeps an address. By XDG's rules, a variable that is no full path does not count."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    return (folder if folder.is_absolute() else Path("~/.config").expanduser()) / "apportion" / NATS_URL_FILE


def nats_url() -> str:
    return _url(nats_url_source(), NATS_URL_VARIABLE)


def nats_url_source() -> str | Path:
    """The variable if it is set, or else the home's file. A login counts only where that file cannot be read."""
    source = _source(NATS_URL_VARIABLE, NATS_URL_FILE)
    with suppress(RuntimeError):  # A container's user may have no home folder.
        if isinstance(source, Path) and not os.access(source, os.R_OK) and os.access(login_file(), os.F_OK):
            return login_file()
    return source


def is_from_login() -> bool:
    return nats_url_source() != _source(NATS_URL_VARIABLE, NATS_URL_FILE)


def own_nats_url() -> str:
    """The address in the home, whatever the variable says."""
    return _url(home() / NATS_URL_FILE, NATS_URL_VARIABLE)


def database_url() -> str:
    return _url(_database_url_source(), DATABASE_URL_VARIABLE)


def origin_of(url: str) -> str:
    """Words for a message that say where this address was found, such as ", from APPORTION_NATS_URL", or nothing."""
    for source, read in (nats_url_source, nats_url), (_database_url_source, database_url):
        with suppress(UnavailableError):
            if url == read():
                return f", from {source()}"
    return ""


def without_credentials(url: str) -> str:
    """The servers in a NATS URL."""
    return ",".join(each.rpartition("@")[2].partition("?")[0] for each in each_server(url))


def each_server(url: str) -> list[str]:
    """One URL for each server, of `tls://USER:PASSWORD@a:4222,b:4222` or of whole URLs with commas in between."""
    servers = []
    for whole in re.split(r",\s*(?=\w+://)", url):
        _, before, hosts, after = re.split(r"^(.*@|.*?://|)([^?]*)", whole)
        servers += [f"{before}{host.strip()}{after}" for host in hosts.split(",") if host.strip()] or [whole]
    return servers


def read_text(file: Path) -> str:
    """Raises OSError."""
    return decode_text(file.read_bytes())


def decode_text(content: bytes) -> str:
    """Text as an editor may have saved it: with a byte order mark, or as UTF-16."""
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf_16 else "utf-8-sig", errors="replace").strip()


def url_in(text: str) -> str:
    """The address in a file or a variable, without comment lines, and without the quotes that an env file leaves."""
    url = " ".join(line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#"))
    return url[1:-1] if url[:1] in ("'", '"') and url.endswith(url[0]) else url


def _database_url_source() -> str | Path:
    return _source(DATABASE_URL_VARIABLE, DATABASE_URL_FILE)


def _source(variable: str, file: str) -> str | Path:
    return variable if os.environ.get(variable, "").strip() else home() / file


def _url(source: str | Path, variable: str) -> str:
    if isinstance(source, str):
        if url := url_in(os.environ[source]):
            return url
        raise UnavailableError(f"no connection: {source} has no address in it. Set it to one, or unset it.")
    try:
        if url := url_in(read_text(source)):
            return url
        cause = "it has no address in it"
    except OSError as error:
        cause = str(error.strerror)
    login = ", join one with `apportion login`" * (variable == NATS_URL_VARIABLE)
    raise UnavailableError(
        f"no connection: cannot read {source} ({cause}). Start a cluster with `apportion up`{login}, or set {variable}."
    )
