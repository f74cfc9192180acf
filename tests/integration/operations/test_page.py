"""The web page, in a real browser. Each test covers several steps, because starting a browser is slow."""

import pytest
from playwright.sync_api import expect

from tests.harness import Response, generate_payloads, wait_until
from tests.harness.dead_letters import run_in_thread
from tests.harness.waiting import DEFAULT_TIMEOUT
from tests.integration.operations.browser import open_browser_page
from tests.integration.operations.support import DEAD_LETTER_WITHOUT_RETRY

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=document.title='run'><script>document.title='run'</script>"
TOKEN = "0123456789abcdef"

expect.set_options(timeout=DEFAULT_TIMEOUT * 1000)


def test_dead_letters_are_managed_by_keyboard_and_markup_is_shown_as_text(
    nats_system, endpoint, create_admin, enter_context
):
    system, admin, name = nats_system, create_admin(nats_system, token=TOKEN), "<b>orders</b> & more/#?"
    endpoint.respond = lambda request: Response(
        400 if request.body == b"junk" else 422, MARKUP.encode() + b"x" * 9000
    )
    payload = MARKUP.encode() + b"\xff" + b"y" * 500_000
    system.publish([payload, b"junk"], {"X-Note": MARKUP})
    daemon = system.start(name=name, **DEAD_LETTER_WITHOUT_RETRY)
    system.wait_until_finished()
    page = enter_context(open_browser_page(http_credentials={"username": "", "password": TOKEN}))
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))

    def press_button(label):
        page.get_by_role("button", name=label, exact=label.isalpha()).press("Enter")

    page.goto(admin.url)
    expect(page.locator("#subscriptions")).to_contain_text(f"{name}idle")
    expect(page.locator("#failures")).to_contain_text(MARKUP)
    expect(page.locator("#dead-letters tr")).to_have_count(2)
    expect(page.locator("#throughput b")).to_have_text("0")
    for _ in range(2):
        page.keyboard.press("Tab")
    expect(page.get_by_role("button", name=name)).to_be_focused()

    page.locator("#dead-letter-list").get_by_label("Status").fill("422")
    page.keyboard.press("Enter")
    expect(page.locator("#dead-letters tr")).to_have_count(1)
    press_button("Open dead letter")
    for section in "response", "headers", "payload":
        expect(page.locator(f"#detail-{section}")).to_contain_text(MARKUP)
    assert (page.locator("body img, body script, td b").count(), page.title()) == (0, "shf")

    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    light_background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light_background

    endpoint.respond = 200
    press_button("Replay")
    endpoint.wait_for_delivery([payload])
    expect(page.get_by_text("No dead letters match.")).to_be_visible()
    page.locator("#dead-letter-list").get_by_label("Status").fill("")
    page.keyboard.press("Enter")
    expect(page.locator("#dead-letters tr")).to_have_count(1)
    prompts = []
    page.on("dialog", lambda dialog: (prompts.append(dialog.message), dialog.accept()))
    page.locator("#dead-letter-list").get_by_label("Status").fill("500")  # Not submitted.
    press_button("Delete all")
    expect(page.locator("#notice")).to_have_text("No matching dead letters.")
    page.locator("#dead-letter-list").get_by_label("Status").fill("")
    page.keyboard.press("Enter")
    expect(page.locator("#dead-letters tr")).to_have_count(1)
    press_button("Delete all")
    expect(page.locator("#notice")).to_have_text("1 deleted.")
    expect(page.locator("#dead-letters tr")).to_have_count(0)
    assert prompts == [f"Permanently delete 1 dead letter of {name}?"]

    press_button("Pause")
    expect(page.locator(".state")).to_have_text("paused")
    press_button("Resume")
    expect(page.locator(".state")).to_have_text("idle")
    wait_until(lambda: daemon.get_logs("resumed"))
    daemon.stop()
    expect(page.get_by_role("alert")).to_contain_text("is not responding")
    assert all(url.startswith(admin.url) for url in requested_urls)


def test_failing_subscription_is_shown_as_bad_with_its_cause(
    nats_system, endpoint, create_admin, enter_context
):
    system, admin = nats_system, create_admin(nats_system)
    endpoint.respond = lambda request: (
        200 if request.path == "/hook" else Response(422, request.path.encode())
    )
    page = enter_context(open_browser_page())  # First, as the state lasts only 30s.
    system.publish(generate_payloads(20))
    system.start(
        system.build_subscription(name="archive"),
        system.build_subscription(
            name="chat", endpoint=f"{endpoint.url}/{TOKEN}", **DEAD_LETTER_WITHOUT_RETRY
        ),
    )
    admin.wait_for_states({"chat": "failing"})

    page.goto(admin.url)

    expect(page.locator(".state.bad")).to_have_text("failing")
    expect(page.locator("#subscriptions small").last).to_contain_text("422")
    expect(page.locator("#overview")).to_have_text("2 subscriptions, 1 unhealthy")
    expect(page.locator("#failures")).to_contain_text("/hook/***")
    assert TOKEN not in page.content()
    assert admin.get_metric("shf_subscription_state", subscription="chat", state="failing") == 1


def test_paging_shows_each_match_once_oldest_first(system, endpoint, create_admin, enter_context):
    admin = create_admin(system)
    endpoint.respond = lambda request: 400 if int(request.body[-6:]) % 6 == 0 else 422
    system.publish(generate_payloads(240))
    system.start(concurrency=1, **DEAD_LETTER_WITHOUT_RETRY)
    system.wait_until_finished()
    ids_by_key = {summary["key"]: summary["id"] for summary in system.list_dead_letters()}
    expected_ids = [
        ids_by_key[request.idempotency_key] for request in endpoint.requests if request.status == 422
    ]
    assert len(expected_ids) == 200
    page = enter_context(open_browser_page())
    page.goto(admin.url)
    id_buttons = page.get_by_role("button", name="Open dead letter")
    next_button = page.get_by_role("button", name="Next")
    expect(id_buttons).to_have_count(50)

    for _ in range(2):
        page.locator("#dead-letter-list").get_by_label("Status").fill("422")
        page.keyboard.press("Enter")
        for offset in range(0, 200, 50):
            if offset:
                next_button.click()
            expect(id_buttons).to_have_text(expected_ids[offset : offset + 50])
        expect(next_button).to_be_hidden()


@pytest.mark.parametrize(
    ("button_label", "prompt_verb", "notice"),
    [("Delete all", "Permanently delete", "20 deleted."), ("Replay all", "Replay", "20 replayed.")],
    ids=["delete", "replay"],
)
def test_bulk_action_affects_only_dead_letters_counted_in_prompt(
    system, endpoint, create_admin, enter_context, button_label, prompt_verb, notice
):
    admin = create_admin(system)
    system.start(**DEAD_LETTER_WITHOUT_RETRY)
    prompts = []

    def dead_letter_payloads(payloads):
        endpoint.respond = 400
        system.publish(payloads)
        wait_until(lambda: set(payloads) <= set(endpoint.bodies))
        system.wait_until_finished()
        endpoint.respond = 200

    def confirm_after_more_dead_letters(dialog):
        prompts.append(dialog.message)
        run_in_thread(dead_letter_payloads, generate_payloads(25, "late"))
        dialog.accept()

    dead_letter_payloads(generate_payloads(20))
    page = enter_context(open_browser_page())
    page.on("dialog", confirm_after_more_dead_letters)
    page.goto(admin.url)

    page.get_by_role("button", name=button_label).click()

    expect(page.locator("#notice")).to_have_text(notice)
    assert prompts == [f"{prompt_verb} 20 dead letters of orders?"]
    expect(page.get_by_role("button", name="Open dead letter")).to_have_count(25)
    late_keys = {request.idempotency_key for request in endpoint.requests if request.body.startswith(b"late")}
    assert {summary["key"] for summary in admin.get("/api/dead").json()["letters"]} == late_keys
