"""The HTML pages, in a real browser. SCREENSHOTS=FOLDER keeps a picture of each."""

import json
import os
import shutil
from datetime import UTC, datetime, timedelta
from math import sin
from pathlib import Path
from random import Random

import pytest
from selenium import webdriver

from apportion_audit.audit import audit
from apportion_audit.report import Series
from apportion_reports.audit.page import page
from tests.support.audit.clusters import ADMINS_EXAMPLE, job, node, queue, surveyed
from tests.support.audit.fixtures import HOSTILE
from tests.support.paths import ROOT

OFFLINE = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver; APPORTION_BROWSER=1 makes infra/run install them")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = [*OFFLINE.split(), "disable-dev-shm-usage", f"user-data-dir={tmp_path_factory.mktemp('browser')}"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def show(browser, tmp_path, request):
    """Opens a page, checks what must be true of every one, and returns a way to ask it things."""

    def show(html):
        (file := tmp_path / "page.html").write_text(html)
        ask = lambda expression: browser.execute_script(f"return {expression}")  # noqa: E731
        for width in (500, 1300):
            browser.set_window_size(width, 2200)
            browser.get(file.as_uri())
            assert ask("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
        assert ask("document.querySelectorAll('script, img, a, iframe, link').length") == 0
        assert (ask("performance.getEntriesByType('resource')"), browser.get_log("browser")) == ([], [])
        if folder := os.environ.get("SCREENSHOTS"):
            browser.save_screenshot(Path(folder, f"{request.node.name}.png"))
        return ask

    return show


def test_the_bars_and_flows_have_the_sizes_of_the_figures(show):
    survey = surveyed(ADMINS_EXAMPLE)
    survey.at = datetime(2026, 1, 8, tzinfo=UTC)
    survey.since = survey.at - timedelta(days=7)
    allocated = [None if 40 < n < 50 else 10 + 6 * sin(n / 9) for n in range(168)]
    survey.history = [
        Series(
            queue="team-a",
            step_seconds=3600,
            allocated=allocated,
            requested=[it and 20 for it in allocated],
            quota=[16] * 168,
        )
    ]
    ask = show(page(audit(survey)))
    widths = "[...document.querySelectorAll('.tree {}')].map(it => it.getBoundingClientRect().width)"
    (one_gpu,) = ask(widths.format("tr:last-child .own"))
    assert [round(it / one_gpu) for it in ask(widths.format(".starved, .tree .borrowed"))] == [12, 18]
    assert ask("[...document.querySelectorAll('.flows .returnable, .flows .owed')].map(it => it.getBBox().height)") == [
        70,
        70,
    ]
    assert ask("document.querySelector('.plot .allocated').getBBox().width") > 300
    assert "Jan 0" in ask("document.querySelector('.plot').textContent")


def test_hostile_names_stay_text(show, call, hostile):
    ask = show(call("audit", "--from", hostile, "--output", "html").out)
    assert ask("document.title") == "Fairness audit · Apportion"
    assert all(name in ask("document.body.innerText") for name in (*HOSTILE[:3], "{{ 7 * 7 }}"))
    boxes = ask("[...document.querySelectorAll('.flows text')].map(it => it.getBBox())")
    assert all(box["x"] >= 0 and box["x"] + box["width"] <= 1200 for box in boxes)


def test_500_queues(show, call, tmp_path):
    random, teams = Random(0), [f"team-{n}" for n in range(480)]
    queues = [queue(f"dept-{n}", 96) for n in range(20)]
    queues += [queue(name, 4, parent=f"dept-{n % 20}") for n, name in enumerate(teams)]
    allocated = {name: random.randint(0, 8) for name in teams}
    jobs = [
        job(name, count + random.randint(1, 3), count, gpuUsage=random.random(), preemptible=random.random() < 0.7)
        for name, count in allocated.items()
    ]
    (file := tmp_path / "large.json").write_text(
        json.dumps({"queues": queues, "nodes": [node("n", sum(allocated.values()))], "jobs": jobs})
    )
    ask = show(call("audit", "--from", file, "--output", "html").out)
    assert ask("document.querySelectorAll('.tree tbody tr').length") == 500
    tops = ask("[...document.querySelectorAll('.flows text[text-anchor=end]')].map(it => it.getBBox())")
    assert all(above["y"] + above["height"] <= below["y"] for above, below in zip(tops, tops[1:], strict=False))  # noqa: RUF007
    assert ask("document.querySelector('.tree').offsetTop") < 4000


def test_the_page_of_a_simulation(show, call, tmp_path):
    example = ROOT / "infra" / "examples" / "in-quota.yaml"
    call("simulate", example, "--html", tmp_path / "simulation.html")
    ask = show((tmp_path / "simulation.html").read_text())
    assert min(ask("[...document.querySelectorAll('.plot .allocated')].map(it => it.getBBox().height)")) > 20
