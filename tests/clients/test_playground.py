"""The playground in headless Chromium. With SCONCE_SCREENSHOTS set to a folder, pictures are saved there."""

import json
import math
import os
import shutil
import subprocess
from urllib.parse import urlsplit

import pytest
from conftest import serve, wait_until
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)><b>𠮷</b>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, client):
    clipboard = ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport={"width": 1280, "height": 760}, permissions=clipboard) as context:
        page, errors, hosts = context.new_page(), [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        page.goto(client.address)
        expect(page.locator("#model")).to_have_text("test")
        yield page
        assert (errors, hosts) == ([], {"127.0.0.1"})


def send(page, prompt, **fields):
    for name, value in fields.items():
        page.fill(f"#{name}", str(value))
    page.fill("#prompt", prompt)
    page.click("#send")
    expect(page.locator("#send")).to_be_enabled()
    return page.locator(".turn.model").last.locator(".token")


def token_bytes(name):
    """The completions route writes a token that is not valid UTF-8 as "bytes:" and an escape for each byte."""
    return bytes.fromhex(name[6:].replace("\\x", "")) if name.startswith("bytes:\\x") else name.encode()


def test_a_chat_shows_the_servers_tokens_and_a_click_shows_the_trace(page, client):
    prompt, fields = "Why is the sky blue?", {"seed": 1, "temperature": 0.8, "top_p": 0.9, "max_tokens": 90}
    page.check("#greedy_first_token")
    tokens = send(page, prompt, **fields)
    choice = client.chat.completions.create(
        model="test",
        messages=[{"role": "user", "content": prompt}],
        logprobs=True,
        extra_body={"trace": True, "greedy_first_token": True},
        **fields,
    ).choices[0]
    entries = choice.logprobs.content
    assert tokens.all_text_contents() == [entry.token for entry in entries]
    lowest, highest = (pick(range(1, 20), key=lambda at: entries[at].logprob) for pick in [min, max])
    colours = tokens.evaluate_all("tokens => tokens.map(token => getComputedStyle(token).backgroundColor)")
    assert colours[lowest] != colours[highest]

    tokens.first.click()
    expect(page.locator("#decision")).to_contain_text("Greedy")
    tokens.nth(lowest).click()
    expect(page.locator("#decision")).to_contain_text("draw")
    trace = choice.trace[lowest]
    assert page.locator("#stages td:last-child").all_text_contents() == list(map(str, trace["remaining"].values()))
    for table, key in [("before", "raw_top"), ("after", "final_top")]:
        shown = [float(cell[:-1]) for cell in page.locator(f"#{table} td:last-child").all_text_contents()]
        assert shown == pytest.approx([100 * math.exp(top["logprob"]) for top in trace[key]], abs=0.006)

    for name, width in [("wide", 1280), ("narrow", 375)]:
        page.set_viewport_size({"width": width, "height": 760})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        if folder := os.environ.get("SCONCE_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def test_the_schedule_applies_from_its_position(page):
    page.click("#add-rule")
    page.get_by_label("Rule from").fill("2")
    page.get_by_label("Rule value").fill("0")
    tokens = send(page, "Tell me a story.", seed=1, max_tokens=4)
    for position, decision in [(1, "draw"), (2, "Greedy")]:
        tokens.nth(position).click()
        expect(page.locator("#decision")).to_contain_text(decision)


def test_replay_and_curl_repeat_an_unseeded_completion(page):
    page.get_by_label("Completion").check()
    text = "".join(send(page, 'It\'s `$HOME`, "she" said\\ and', max_tokens=12).all_text_contents())
    page.click("#replay")
    expect(page.locator("#status")).to_contain_text("tokens and logprobs")
    page.click("#copy")
    command = page.text_content("#curl")
    # The page writes to the clipboard asynchronously.
    wait_until(lambda: page.evaluate("navigator.clipboard.readText()") == command)
    events = subprocess.check_output(["bash", "-c", command], text=True).split("\n\n")[:-2]
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    # Any token can be drawn, and the page shows special ones that the answer's text omits. So the tokens are compared.
    names = [name for choice in choices for name in choice["logprobs"]["tokens"]]
    assert b"".join(map(token_bytes, names)).decode(errors="replace") == text


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_an_answer_that_ends_inside_a_character_shows_a_replacement_character(page, mode):
    page.get_by_label(mode, exact=True).check()
    tokens = send(page, "Hello", seed=1, max_tokens=1, extra=json.dumps({"guided_choice": ["𠮷"]}))
    assert tokens.all_text_contents() == ["\ufffd"]


def test_text_is_never_rendered_as_html(page):
    tokens = send(page, MARKUP, extra=json.dumps({"guided_choice": [MARKUP]}))
    assert "".join(tokens.all_text_contents()) == MARKUP
    tokens.first.click()
    expect(page.locator(".turn.user")).to_have_text(MARKUP)
    expect(page.locator(".chosen-token")).to_contain_text("<")
    assert page.locator("img, b").count() == 0


def test_an_error_keeps_the_prompt_and_stop_ends_a_stream(page):
    send(page, "Hello", top_p=2)
    expect(page.locator("#error")).to_contain_text("top_p")
    expect(page.locator("#prompt")).to_have_value("Hello")
    for name, value in {"top_p": "", "max_tokens": "5000", "extra": '{"ignore_eos": true}'}.items():
        page.fill(f"#{name}", value)
    page.click("#send")
    expect(page.locator(".token").first).to_be_visible()
    page.click("#stop")
    expect(page.locator("#status")).to_contain_text("stopped")


def test_the_page_asks_for_the_api_key_if_the_server_needs_one(page):
    with serve("--api-key", "sesame") as guarded:
        page.goto(guarded.address)
        expect(page.locator("#error")).to_contain_text("API key")
        assert send(page, "Hello", key="sesame", temperature=0, max_tokens=2).count() == 2
        page.click("#copy")
        assert "sesame" not in page.text_content("#curl")
