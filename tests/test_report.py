"""The report, in headless Chromium. Each test leaves a screenshot in its temporary folder."""

import os
import shutil

import pytest
import runs
from selenium.webdriver import Chrome, ChromeOptions, ChromeService
from support import KERNEL, REAL_LOG, invoke

from kernel_search.text import printable

QUIET = (
    "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def browser(lacking):
    options, driver = ChromeOptions(), shutil.which("chromedriver")
    options.binary_location = shutil.which("chromium") or ""
    if not (driver and options.binary_location):
        lacking("chromium and chromedriver are not both on the PATH")
    for flag in ("--headless", "--disable-gpu", "--window-size=1100,2400", *QUIET.split()):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with Chrome(options, ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def look(browser, tmp_path):
    def look(log):
        log = log.write(tmp_path / "my log.db") if isinstance(log, runs.Writer) else log
        page = tmp_path / "report.html"
        assert invoke("report", "--log", log, "--out", page).exit_code == 0
        browser.get(page.as_uri())
        browser.save_screenshot(tmp_path / "report.png")
        assert browser.get_log("browser") == []  # Anything that the page tried to load would be refused here.
        assert ask("performance.getEntriesByType('resource').length + document.scripts.length") == 0
        assert ask("[...document.images].every(image => image.naturalWidth > 0)")
        assert ask("[...document.links].every(link => document.getElementById(link.hash.slice(1)))")
        assert ask("document.documentElement.scrollWidth <= innerWidth")
        return ask("document.body.innerText")

    def ask(expression):
        return browser.execute_script(f"return {expression}")

    look.ask = ask
    return look


def test_the_real_log_has_every_plot_and_a_link_opens_its_candidate(look, browser):
    text = look(REAL_LOG)
    assert all(words in text for words in ("412.4 µs", "NVIDIA H100", "producer-warps", "wgmma-operand-race"))
    assert look.ask("document.images.length") == 6
    browser.find_element("link text", "1897f864-c3").click()
    entry = browser.find_element("id", "1897f864-c3")
    assert "kernel-search replay 1897f864-c3 --log" in entry.text
    entry.find_element("xpath", ".//summary[starts-with(., 'Changes from 1897f864-c2')]").click()
    assert any(line.is_displayed() for line in entry.find_elements("tag name", "ins"))


def test_an_empty_run(look):
    text = look(runs.Writer(card=None))
    assert ("There are none yet" in text, look.ask("document.images.length")) == (True, 0)


def test_an_untimed_run_shows_no_time(look):
    text = look(runs.small(card=None))
    assert ("has had no GPU" in text, "4 of 6" in text, "µs" in text) == (True, True, False)


@pytest.mark.slow
def test_a_run_of_2000_candidates(look):
    assert "of 2000" in look(runs.large(2000))
    assert look.ask("[document.querySelectorAll('.entry .source').length, document.images.length]") == [
        2000,
        6,
    ]


def test_the_words_of_kernels_and_models_stay_text(look):
    words = printable(runs.HOSTILE)
    assert words in look(runs.small(words=runs.HOSTILE))
    assert look.ask("document.querySelector('.source').textContent") == f"{KERNEL}# 1: {words}\n"
    assert look.ask("[document.images.length, document.title.startsWith('=1+1')]") == [6, True]
    assert look.ask("document.body.textContent").count("/my log.db'") == 7


@pytest.mark.parametrize(
    ("out", "cause"), [("log.db", "would overwrite"), ("no/a.html", "No such"), (".", "directory")]
)
def test_a_bad_place_for_the_page_is_refused(tmp_path, out, cause):
    before = (log := runs.Writer().write(tmp_path / "log.db")).read_bytes()
    result = invoke("report", "--log", log, "--out", tmp_path / out)
    assert (result.exit_code, cause in result.stderr, log.read_bytes()) == (2, True, before)
