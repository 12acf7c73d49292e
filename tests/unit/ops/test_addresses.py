"""Hosts, ports and the address of NATS, as people write them."""

import pytest

from apportion import home as homes
from apportion.errors import BadInputError
from apportion.wire.addresses import Endpoint
from apportion_ops.servers.ports import spare_port


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        (" GPU-01.example.com\n", "gpu-01.example.com", None),
        ("10.0.0.1:4333", "10.0.0.1", 4333),
        ("0:0::1", "::1", None),
        ("[::1]", "::1", None),
        ("[FD00::1]:4333", "fd00::1", 4333),
        ("tls://localhost:4333/", "localhost", 4333),
        (":4333", "", 4333),
    ],
)
def test_a_host_and_its_port(text, host, port):
    assert Endpoint.parse(text) == Endpoint.parse(str(Endpoint(host, port))) == (host, port)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("10.0.0.1/24", "is a network"),
        ("10.0.0.256", "not a valid IP address"),
        ("a:99999", "port must be"),
        ("me:s3cret", "port must be"),
        ("me:s3cret@a", "without a user"),
        ("a b", "expected a host's name"),
        ("", "expected a host's name"),
    ],
)
def test_what_is_no_host(text, cause):
    with pytest.raises(BadInputError, match=cause) as raised:
        Endpoint.parse(text)
    assert "s3cret" not in str(raised.value)


def test_whole_urls_may_be_listed():
    urls = ["nats://u:s3cret@a:1", "nats://u:s3cret@b:2"]
    assert homes.each_server(", ".join(urls)) == urls
    assert homes.without_credentials(",".join(urls)) == "a:1,b:2"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_address_as_an_editor_saves_it(home, encoding):
    (home / "nats.url").write_text('# The lab\r\n"nats://u:p@a:1"\r\n\r\n', encoding=encoding)
    assert homes.nats_url() == "nats://u:p@a:1"


@pytest.mark.parametrize(
    ("url", "cause"),
    [("http://u:s3cret@a:1", "starts with http://"), ("nats://u:s3cret@", "no host"), ("nats://u:s3cret", "port must")],
)
def test_an_address_that_cannot_be_used_says_why_and_where_it_is_from(call, monkeypatch, url, cause):
    monkeypatch.setenv("APPORTION_NATS_URL", url)
    message = call("get", "jobs", status=2).err
    assert cause in message
    assert "from APPORTION_NATS_URL" in message
    assert "s3cret" not in message


def test_a_failure_says_where_the_command_looked(call, home):
    file = home / "nats.url"
    assert f"cannot read {file} (No such file" in call("get", "jobs", status=3).err
    file.write_text("\n")
    assert f"cannot read {file} (it has no address" in call("get", "jobs", status=3).err
    file.write_text(f"nats://u:p@127.0.0.1:{(port := spare_port())}")
    assert f"NATS at 127.0.0.1:{port}, from {file} (" in call("get", "jobs", status=3).err


def test_the_variable_comes_before_the_home_and_the_home_before_a_login(home, monkeypatch):
    homes.login_file().parent.mkdir(parents=True)
    homes.login_file().write_text("nats://login")
    assert (homes.nats_url(), homes.origin_of("nats://login")) == ("nats://login", f", from {homes.login_file()}")
    (home / "nats.url").write_text("nats://home")
    assert homes.nats_url() == "nats://home"
    monkeypatch.setenv("APPORTION_NATS_URL", "nats://variable")
    assert homes.nats_url() == "nats://variable"


@pytest.mark.parametrize("folder", ["", "relative"])
def test_a_login_is_in_dot_config_unless_xdg_gives_a_full_path(monkeypatch, folder):
    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.setenv("XDG_CONFIG_HOME", folder)
    assert str(homes.login_file()) == "/home/ann/.config/apportion/nats.url"
