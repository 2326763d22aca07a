"""The status page in headless Chromium. Every name that the server has is made of HTML."""

import time
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

import feedline
import feedline_server as fs
from tests.api.status.watching import training
from tests.folders import noise, save
from tests.requirements import program, require

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::feedline.BadSampleWarning")]
TOKEN = "page-0123456789abcdef"
PIPELINE, CLASS, FILE, TAG, COLUMN = (
    f"<img class=planted src=x onerror=alert('{name}')>{'w' * 50}" for name in ("pipeline", "class", "file", "tag", "x")
)
CLOSING = "</pre></noscript></script><p class=planted>100%"


def never_done(number):
    time.sleep(600)
    yield {"x": number}


@pytest.fixture(scope="module")
def browser():
    require(find_spec("playwright"), "needs Playwright: pip install playwright")
    path = program("chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        browser.expect = expect
        yield browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    for number in range(23):
        save(root / "photos" / CLASS / f"{FILE}{number}.png", noise(32, 32, number))
    (root / "photos" / CLASS / f"{FILE}.png").write_bytes(b"")
    (root / "tokens").write_text(TOKEN)
    pipelines = {
        PIPELINE: fs.Pipeline(fs.ImageFolder(root / "photos"), [fs.RandomCrop(24)]),
        CLOSING: fs.Pipeline(fs.Rows([{COLUMN: CLOSING}])),
        "cold": fs.Pipeline(fs.Generated([(1,)], never_done)),
    }
    with (
        fs.serve(pipelines, token_file=root / "tokens", threads=1) as server,
        feedline.connect(server.target, token=TOKEN) as client,
        training(client, 0.2, PIPELINE, tag=TAG),
    ):
        yield server


@pytest.fixture
def visit(browser):
    """Opens a server's page as one who has typed the token in. Nothing may go wrong in it, or go anywhere else."""
    with ExitStack() as stack:

        def open_page(server, **options):
            credentials = {"username": "", "password": TOKEN}
            page = stack.enter_context(browser.new_context(http_credentials=credentials, **options)).new_page()
            page.faults, page.asked = [], []
            page.on("request", lambda request: page.asked.append(request.url))
            page.on("console", lambda message: page.faults.append(message.text))
            page.on("pageerror", lambda error: page.faults.append(str(error)))
            page.on("dialog", lambda dialog: page.faults.append(dialog.message))
            page.headers = page.goto(server.http_url).headers
            return page

        yield open_page


@pytest.mark.parametrize(("width", "scheme"), [(1366, "light"), (1366, "dark"), (360, "light"), (360, "dark")])
def test_the_page_fits_and_shows_names_as_text(browser, server, visit, width, scheme):
    page, expect = visit(server, viewport={"width": width, "height": 768}, color_scheme=scheme), browser.expect

    def check_whole():
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator(".planted").count() == 0

    expect(page.locator("#tabs a")).to_have_text([PIPELINE, CLOSING, "cold"])
    page.get_by_role("link", name="cold").click()
    expect(page.locator("#warming")).to_contain_text("0 of 1")
    expect(page.locator("#samples")).to_have_text("Samples are shown once the cache is full.")

    page.get_by_role("link", name=CLOSING).click()
    expect(page.locator("#samples td").last).to_have_text(CLOSING)
    expect(page.locator("#schema")).to_contain_text(COLUMN)
    check_whole()

    page.get_by_role("link", name=PIPELINE).click()
    expect(page.locator("#trainers td").first).to_contain_text(TAG)
    expect(page.locator("#bad code")).to_have_text(f"{CLASS}/{FILE}.png")
    expect(page.locator("figcaption b").first).to_have_text(CLASS)
    expect(page.locator("figure img").first).to_have_js_property("naturalWidth", 24)
    expect(page.locator("#throughput .line, #queues .line")).to_have_count(3)
    expect(page.locator("#waiting b")).to_contain_text("%")
    check_whole()

    red = page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])")
    assert (red < 128) == (scheme == "dark")
    assert [url for url in page.asked if not url.startswith((server.http_url, "data:"))] == []
    assert page.faults == []


def test_the_policy_lets_no_markup_or_script_in(server, visit):
    page = visit(server)
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    attempts = ["document.body.innerHTML = '<p>'", "document.createElement('script').text = 'alert(1)'"]
    for attempt in attempts:
        assert "Trusted" in page.evaluate(f"() => {{ try {{ {attempt} }} catch (error) {{ return error.message }} }}")


def test_without_scripts_the_page_is_text(server, visit):
    page = visit(server, java_script_enabled=False)
    assert all(words in page.locator("pre").inner_text() for words in (f"{PIPELINE}: 24 samples", CLOSING))
    assert page.locator(".planted").count() == 0


def test_the_page_follows_its_server_from_idle_to_gone(browser, client, visit):
    page, expect = visit(client.server), browser.expect
    expect(page.locator("#headline")).to_have_text("No trainer is reading.")
    shown = page.locator("figure img").first.get_attribute("src")
    page.get_by_role("button", name="Show others").click()
    expect(page.locator("figure img").first).not_to_have_attribute("src", shown)
    with training(client, 0.3):
        expect(page.locator("#headline")).to_contain_text("Trainers wait")
        expect(page.locator("#split")).to_contain_text("training")
    client.server.stop()
    expect(page.locator("#headline")).to_have_text("The server does not answer.")
