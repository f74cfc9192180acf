"""The page's history, retries and payload editor, and how it behaves when things change around it."""

import os
import re
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.harness import Response, generate_payloads, wait_until
from tests.harness.waiting import DEFAULT_TIMEOUT
from tests.integration.operations.browser import open_browser_page
from tests.integration.operations.support import DEAD_LETTER_WITHOUT_RETRY, reload_config

pytestmark = pytest.mark.slow

TOKEN = "0123456789abcdef"
ONE_HOUR = {"schedule": ["1h"], "max": "1h"}

expect.set_options(timeout=DEFAULT_TIMEOUT * 1000)


def test_retry_is_run_given_up_edited_replayed_and_traced(nats_system, endpoint, create_admin, enter_context):
    system, admin = nats_system, create_admin(nats_system)
    endpoint.respond = lambda request: 200 if b"fixed" in request.body else Response(409, b"<b>no stock</b>")
    system.publish([b'{"id": 8812,\t"sku": "wrong"}', b'{"id": 8813}'])
    system.start(history={"id": "json.id"}, retry=ONE_HOUR)
    page = enter_context(open_browser_page(timezone_id="Asia/Tokyo"))
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(admin.url)
    expect(page.locator("#retries tr")).to_have_count(2)

    page.get_by_role("button", name="Retry now: 1").click()
    endpoint.wait_for_requests(3)
    wait_until(lambda: len(admin.get("/api/history", id="8812").json()["attempts"]) == 2)
    page.get_by_role("button", name="Give up on 1").click()
    expect(page.locator("#notice")).to_have_text("1 dead-lettered.")
    page.get_by_role("button", name="Open dead letter").click()
    died_text = admin.get("/api/dead").json()["letters"][0]["died"][:19].replace("T", " ") + " UTC"
    for selector in "#dead-letters", "#detail-fields":
        expect(page.locator(selector)).to_contain_text(died_text)
    page.get_by_role("button", name="Edit").click()
    expect(page.locator("#payload-editor")).to_have_value('{"id": 8812,\t"sku": "wrong"}')
    page.locator("#payload-editor").fill('{"id": 8812, "sku": "fixed é"}')
    page.get_by_role("button", name="Replay edited").click()
    endpoint.wait_for_delivery(['{"id": 8812, "sku": "fixed é"}'.encode()])
    wait_until(lambda: len(admin.get("/api/history", id="8812").json()["attempts"]) == 3)

    page.get_by_label("Message ID").fill("8812")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.locator("#timeline .state")).to_have_text(["failed", "failed", "delivered"])
    expect(page.locator("#timeline pre").first).to_have_text("<b>no stock</b>")
    page.get_by_role("button", name="Retry all").click()
    expect(page.locator("#notice")).to_have_text("1 run.")
    endpoint.wait_for_requests(5)


def test_binary_payload_paging_and_failed_replay(nats_system, endpoint, create_admin, enter_context):
    system, admin, payload = nats_system, create_admin(nats_system), b"\xef\xbb\xbfa\x00\xe9"
    endpoint.respond = Response(422, b"x" * 5000)
    system.publish([payload, *generate_payloads(79)])
    system.start(concurrency=1, **DEAD_LETTER_WITHOUT_RETRY)
    system.wait_until_finished()
    page = enter_context(open_browser_page(viewport={"width": 360, "height": 740}))
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(admin.url)
    dead_letters = page.locator("#dead-letter-list")

    page.get_by_role("button", name="Open dead letter 1", exact=True).click()
    expect(page.locator("#detail-payload")).to_have_text(r"\ufeffa\x00\xe9")
    expect(page.locator("#response-title")).to_contain_text("cut")
    expect(page.locator("#edit")).to_be_hidden()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert Path(download.value.path()).read_bytes() == payload
    page.keyboard.press("Escape")

    expect(dead_letters.locator(".range")).to_have_text("1–50 of 80")  # noqa: RUF001
    dead_letters.get_by_role("button", name="Next").press("Enter")
    expect(dead_letters.locator(".range")).to_have_text("51–80 of 80")  # noqa: RUF001
    expect(dead_letters.locator("table")).to_be_focused()
    expect(dead_letters.locator("tbody tr").first).to_be_in_viewport()

    dead_letters.get_by_role("button", name="Replay all").click()
    expect(page.locator("#notice")).to_have_text("80 replayed.")
    page.mouse.move(0, 0)
    expect(page.get_by_role("button", name="Open dead letter 81", exact=True)).to_be_attached()


def test_page_follows_its_url_and_reports_why_it_is_stale(nats_system, create_admin, enter_context):
    system, admin = nats_system, create_admin(nats_system, token=TOKEN)
    subscriptions = [system.build_subscription(name=name) for name in ("first", "second")]
    daemon = system.start(*subscriptions)
    page = enter_context(open_browser_page(http_credentials={"username": "", "password": TOKEN}))
    page.goto(admin.url)
    dead_letters, banner = page.locator("#dead-letter-list"), page.get_by_role("alert")

    expect(page.locator("#selected-name")).to_have_text("first")
    page.evaluate("location.hash = 'subscription=second'")
    expect(page.locator("#selected-name")).to_have_text("second")
    dead_letters.get_by_label("Since").fill("2027-01-01 09:00")
    with page.expect_request(re.compile("since=2027-01-01T09%3A00Z")):
        page.keyboard.press("Enter")
    page.reload()
    expect(dead_letters.get_by_label("Since")).to_have_value("2027-01-01 09:00")
    page.get_by_role("button", name="Pause").dblclick(delay=100)
    expect(page.get_by_role("button", name="Resume")).to_be_visible()

    os.kill(daemon.pid, signal.SIGSTOP)
    page.mouse.wheel(0, 2000)
    expect(banner).to_contain_text("not responding", timeout=20_000)
    expect(banner).to_be_in_viewport()
    os.kill(daemon.pid, signal.SIGCONT)
    expect(banner).to_be_hidden()
    assert (len(daemon.get_logs("paused")), daemon.get_logs("resumed")) == (1, [])

    daemon.stop()
    page.get_by_role("button", name="first").click()
    expect(dead_letters).to_contain_text("Failed to fetch")
    daemon = system.start()
    expect(dead_letters).to_contain_text("No dead letters.")

    system.forwarder["admin"]["token"] = TOKEN[::-1]
    system.configure(*subscriptions)
    reload_config(daemon)
    expect(banner).to_contain_text("rejects this page's token")
