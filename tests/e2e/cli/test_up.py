"""`up` and `demo`: what they start, what they survive, and what they leave behind."""

import re
import signal
import socket
import stat
import subprocess
from urllib.parse import urlsplit

import psutil

from apportion_ops.servers.server import Access
from tests.support.up import APPORTION, is_alive
from tests.support.waiting import wait_until


def test_servers_listen_on_loopback_and_keep_their_secrets(cluster):
    urls = [urlsplit(url) for url in (cluster.nats_url, cluster.database_url)]
    for url in urls:
        listening = {
            it.laddr.ip for it in psutil.net_connections() if it.status == "LISTEN" and it.laddr.port == url.port
        }
        assert listening == {"127.0.0.1"}
    shown = [cluster.output, *(log.read_text() for log in (cluster.home / "logs").iterdir())]
    shown += [" ".join(cluster.child(record.stem).cmdline()) for record in (cluster.home / "run").iterdir()]
    assert not [text for text in shown for url in urls if url.password in text]
    for name in ("nats.url", "database.url", "nats.json", "postgres.json", "nats/server.conf"):
        assert stat.S_IMODE((cluster.home / name).stat().st_mode) == 0o600


def test_up_says_which_scoring_it_uses(cluster):
    assert re.search(r"^placement: .*cpu", cluster.output, re.MULTILINE | re.IGNORECASE)


def test_a_second_up_in_one_home_is_refused(cluster):
    second = cluster.cli("up", check=False)
    assert second.returncode == 2
    assert f"already runs in {cluster.home} (pid {cluster.process.pid})" in second.stderr
    assert cluster.json("get", "queues")


def test_a_killed_cluster_comes_back_and_a_stopped_one_leaves_nothing(up):
    up.start("--scoring", "cpu")
    up.apply({"queues": [{"name": "q"}]})
    urls = up.nats_url, up.database_url
    run = up.spawn("run", "-q", "q", "--", "sh", "-c", "echo attempt; sleep 600")
    assert run.stdout.readline() == "attempt\n"

    up.kill()
    assert (up.home / "postgres" / "postmaster.pid").exists()
    up.start("--scoring", "cpu")
    assert (up.nats_url, up.database_url) == urls
    assert run.stdout.readline() == "attempt\n"

    tree = up.tree()
    assert any("echo attempt; sleep 600" in process.cmdline() for process in tree)
    assert up.stop(signal.SIGTERM) == 0
    wait_until(lambda: not any(map(is_alive, tree)), 5)
    assert "Traceback" not in up.output


def test_up_moves_off_busy_ports_restarts_what_dies_and_takes_its_children_along(up):
    usual = [Access.load(up.home / name, None).port for name in ("nats.json", "postgres.json")]
    with socket.create_server(("127.0.0.1", usual[0])), socket.create_server(("127.0.0.1", usual[1])):
        up.start("--no-agent", "--scoring", "cpu")
    assert not {urlsplit(url).port for url in (up.nats_url, up.database_url)} & set(usual)
    assert up.output.count("is busy") == 2

    names = ("postgres", "nats", "ledger")
    for name in names:
        up.child(name).kill()
    queues = up.file({"queues": [{"name": "q"}]})
    wait_until(lambda: up.cli("apply", "-f", queues, check=False).returncode == 0, 90)
    assert all(f"{name} ended with status 137; starting it again" in up.output for name in names)

    tree = up.tree()
    up.process.kill()
    wait_until(lambda: not any(map(is_alive, tree)))


def test_a_service_that_cannot_start_stops_up_and_shows_its_message(up, nats_url, database_url):
    up.environment |= {
        "APPORTION_NATS_URL": nats_url,
        "APPORTION_DATABASE_URL": database_url,
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = up.cli("up", "--no-agent", "--scoring", "gpu", check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search(r"placement ended with status 2 .*\nerror: [^\n]*gpu", done.stderr, re.IGNORECASE | re.DOTALL)
    assert not list((up.home / "run").iterdir())
    assert not (up.home / "postgres").exists()
    assert not (up.home / "nats").exists()


def test_a_named_server_that_is_not_there_gives_status_3(up, nats_url):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        database_url = f"postgresql://user:secret@127.0.0.1:{unused.getsockname()[1]}/db"
        up.environment |= {"APPORTION_NATS_URL": nats_url, "APPORTION_DATABASE_URL": database_url}
        done = up.cli("up", check=False)
    assert done.returncode == 3
    assert "no connection to Postgres" in done.stderr
    assert "secret" not in done.stderr


def test_the_demo_tells_its_story_apart_from_any_cluster(cluster, tmp_path):
    environment = cluster.environment | {"TMPDIR": str(tmp_path), "APPORTION_NATS_URL": cluster.nats_url}
    done = subprocess.run([*APPORTION, "demo"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "its own 8, and 24 borrowed" in done.stdout
    assert len(re.findall(r"sweep-\d: ", done.stdout)) == 4
    assert "the 4 evicted jobs run again" in done.stdout
    assert "research is starved of 8 GPUs that batch has borrowed" in done.stdout
    assert "archive has 8 GPUs at a utilisation of 3%" in done.stdout
    assert not list(tmp_path.iterdir())
    assert "research" not in [queue["name"] for queue in cluster.json("get", "queues")]
