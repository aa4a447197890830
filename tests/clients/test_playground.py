"""The playground in headless Chromium. With SCONCE_SCREENSHOTS set to a folder, pictures are saved there."""

import json
import math
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from conftest import MODEL, serve, wait_until
from playwright.sync_api import expect, sync_playwright
from scripted_model import PARAMETERS, SECOND_TURN, write_model

MARKUP = "<img src=x onerror=alert(1)><b>𠮷</b>"
CAT = "Repeat after me: the cat sat on the mat."
ENDLESS = {"max_tokens": 5000, "extra": '{"ban_eos_token": true}'}
WIDE = {"viewport": {"width": 1440, "height": 800}}
PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True, "is_mobile": True, "device_scale_factor": 2}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def open_page(browser, server, screen=WIDE):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **screen) as context:
        page, errors, hosts = context.new_page(), [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        page.goto(server.address)
        expect(page.locator("#model:not(:empty), #error:not(:empty)")).to_be_attached()
        yield page
        assert (errors, hosts) == ([], {"127.0.0.1"})


@pytest.fixture
def page(browser, client):
    with open_page(browser, client) as page:
        yield page


def screenshot(page, name):
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    if folder := os.environ.get("SCONCE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def set_fields(page, **fields):
    for name, value in fields.items():
        group = page.locator(f"details:has(#{name})")
        if group.get_attribute("open") is None:
            group.locator("summary").click()
        page.check(f"#{name}") if value is True else page.fill(f"#{name}", str(value))


def start(page, prompt, **fields):
    set_fields(page, **fields)
    page.fill("#prompt", prompt)
    page.click("#send")


def finish(page):
    """Waits for the request to end, and returns the last answer's tokens."""
    expect(page.locator("#send")).to_be_enabled()
    return page.locator(".answer:visible").last.locator(".token")


def send(page, prompt, **fields):
    start(page, prompt, **fields)
    return finish(page)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def text_of(tokens):
    return "".join(tokens.all_text_contents())


def why(page, token):
    token.click()
    return page.text_content("#why")


def chat(client, prompt, **fields):
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="test", messages=messages, extra_body=fields).choices[0]


def hold_requests(page):
    """Keeps generating requests from reaching the server."""
    page.route("**/completions", lambda route: None)


def test_the_table_shows_each_candidate_through_the_stages(page, client):
    prompt, fields = "Tell me a story about a dog.", {"seed": 3, "temperature": 0.8, "top_k": 20, "max_tokens": 30}
    tokens = send(page, prompt, **fields)
    raw, drawn_from = (
        chat(client, prompt, logprobs=True, top_logprobs=20, logprobs_mode=mode, **fields).logprobs.content
        for mode in ["raw", "processed"]
    )
    assert tokens.all_text_contents() == [entry.token for entry in raw]
    lowest, highest = (pick(range(len(raw)), key=lambda at: raw[at].logprob) for pick in [min, max])
    colours = tokens.evaluate_all("tokens => tokens.map(token => getComputedStyle(token).backgroundColor)")
    assert colours[lowest] != colours[highest]

    rank = 1 + [top.token for top in drawn_from[lowest].top_logprobs].index(raw[lowest].token)
    assert rank > 5, "the chosen token must be listed although it is not among the top five"
    assert re.fullmatch(
        rf".* won a random draw, .* the {rank}th likeliest of 20 tokens\.", why(page, tokens.nth(lowest))
    )
    assert page.locator("thead th").all_text_contents() == ["token", "model", "temperature0.8", "top_k20"]
    assert page.locator("tfoot td").all_text_contents() == ["49,152", "20"]
    expect(page.locator("tr.chosen th")).to_have_text(json.dumps(raw[lowest].token))
    for column, entries in [("nth-of-type(1)", raw), ("last-child", drawn_from)]:
        shown = [float(cell[:-1]) for cell in page.locator(f"tbody td:{column}").all_text_contents()]
        expected = [*entries[lowest].top_logprobs[:5], entries[lowest]]
        assert shown == pytest.approx([100 * math.exp(entry.logprob) for entry in expected], rel=0.05)


def test_the_sentence_names_the_penalty_or_the_bias_that_moved_the_favourite(page):
    tokens = send(page, CAT, temperature=0, repetition_penalty=1.5, max_tokens=12)
    sentences = [why(page, token) for token in tokens.all()]
    pattern = r'repetition_penalty lowered the model\'s favourite " cat" \(86%\) by [\d.]+, so " dog" came out on top'
    assert any(re.match(pattern, sentence) for sentence in sentences), sentences
    assert page.locator("thead th").all_text_contents() == ["token", "model", "repetition_penalty1.5", "greedy"]
    expect(page.locator("dt:text-is('Off') + dd")).to_contain_text("top_n_sigma")

    page.get_by_label("Completion").check()
    token = send(page, "The capital of Australia is", repetition_penalty="", max_tokens=1, bias='" Canberra": -5')
    assert why(page, token).startswith('logit_bias lowered the model\'s favourite " Canberra"')
    expect(page.locator("tbody tr").first).to_contain_text("−5")
    token = send(page, "The capital of Australia is", bias='" Paris" 30')
    assert why(page, token).startswith('logit_bias raised " Paris" by 30, past')
    token = send(page, "The capital of Australia is", bias="", extra='{"bad_words": ["Canberra"]}')
    assert why(page, token).startswith('bad_words removed the model\'s favourite " Canberra"')
    send(page, "Hello", bias='"two words": 1')
    expect(page.locator("#error")).to_contain_text('is 2 tokens: "two" (id')


@pytest.mark.parametrize(
    "fields, pattern",
    [
        ({"bias": '" dog": 30', "min_p": 0.05}, 'logit_bias raised " dog" by 30.* the only token that min_p left'),
        (
            {"choices": "yes\nno", "bias": '"no": 30', "temperature": 0},
            'the grammar removed the model\'s favourite "The".*, logit_bias raised "no" by 30, past "y"',
        ),
        ({"temperature": 0.3, "extra": '{"dynatemp_range": 1, "dynatemp_exponent": 8}'}, "dynamic temperature fell"),
        ({"greedy_threshold": 0.9, "repetition_penalty": 1.2}, "% after constraints and penalties is below 90%"),
        ({"xtc_probability": 1, "extra": '{"xtc_threshold": 0.01}'}, "XTC removed the model's favourite"),
        ({"temperature": 0.01}, "a chance of >99.9% as the likeliest"),
    ],
)
def test_the_sentence_names_every_stage_that_decided(page, fields, pattern):
    assert re.search(pattern, why(page, send(page, CAT, seed=1, max_tokens=1, **fields)))


def test_the_sentence_names_the_gate_and_the_rule(page):
    set_fields(page, greedy_first_token=True)
    page.click("#add-rule")
    page.get_by_label("Rule from").fill("2")
    page.get_by_label("Rule value").fill("0")
    tokens = send(page, "Tell me a story.", seed=1, max_tokens=3)
    for position, words in enumerate(["set by greedy_first_token", "random draw", "set by sampling_schedule[0]"]):
        assert words in why(page, tokens.nth(position))

    page.get_by_label("Remove rule").click()
    page.uncheck("#greedy_first_token")
    page.get_by_label("Completion").check()
    token = send(page, "My favourite word is", greedy_threshold=0.5, max_tokens=1)
    assert re.search(r"greedy_threshold .* not likely enough \([\d.]+% is below 50%\)", why(page, token))
    token = send(page, "1, 2, 3, 4, 5, 6, 7, 8, 9, 1", greedy_threshold="", adaptive_sampling=True)
    assert re.search(r"adaptive_sampling .* when the model is sure \(\S+ reaches 90%\)", why(page, token))


def test_picking_a_candidate_continues_beside_the_first_answer(browser):
    with serve(name=MODEL) as server, open_page(browser, server) as page:
        fields = {"seed": 1, "temperature": 0.7, "top_p": 0.9, "max_tokens": 60, "repetition_penalty": 1.1}
        first = send(page, "Why is the sky blue?", **fields).all_text_contents()
        tokens = page.locator(".token")
        at = next(at for at in range(5, len(first)) if re.search("lowered.*random draw", why(page, tokens.nth(at))))
        button = page.locator("#candidates button").first
        picked = json.loads(button.text_content())
        button.click()
        second = finish(page)
        assert second.all_text_contents()[: at + 1] == [*first[:at], picked] and second.count() > at + 1
        left, right = page.locator(".answer").all()
        assert left.locator(".token").all_text_contents() == first
        assert left.bounding_box()["y"] == right.bounding_box()["y"]
        assert "was picked for the model" in why(page, second.nth(at))
        tokens.nth(at).click()
        screenshot(page, "wide")
        page.set_viewport_size({"width": 1100, "height": 700})
        assert left.bounding_box()["y"] == right.bounding_box()["y"]
        screenshot(page, "medium")

        for card, prompt in [(right, "Go on."), (left, "More.")]:
            expected = text_of(card.locator(".token"))
            card.get_by_label("Go on from this").check()
            hold_requests(page)
            with page.expect_request("**/completions") as sent:
                start(page, prompt)
            page.click("#stop")
            assert sent.value.post_data_json["messages"][1]["content"] == expected


def test_a_branch_keeps_to_the_schema_and_choices_work(page):
    schema = {"type": "array", "items": {"enum": ["cat", "dog", "fox"]}, "minItems": 2, "maxItems": 2}
    tokens = send(page, "List two pets.", seed=1, schema=json.dumps(schema))
    first = json.loads(text_of(tokens))
    tokens.filter(has_text=first[0]).first.click()
    assert page.locator("tr:has(td[title='Removed by grammar']) button").count() == 0
    page.locator("#candidates button").filter(has_not_text=first[0][0]).first.click()
    second = json.loads(text_of(finish(page)))
    assert second[0] != first[0] and len(second) == 2 and {*first, *second} <= {"cat", "dog", "fox"}
    assert text_of(send(page, "Which?", schema="", choices="left\n\nright\n")) in ["left", "right"]


def test_asking_again_takes_a_new_seed_and_keeps_the_first_answer(page):
    first = text_of(send(page, "Tell me a story.", seed=1, max_tokens=20, temperature=1.5))
    press(page, "Ask again with a new seed")
    assert text_of(finish(page)) != first == text_of(page.locator(".answer").first.locator(".token"))
    assert "seed 1 " not in page.locator(".summary").last.text_content()
    set_fields(page, temperature=0)
    press(page, "Ask again with a new seed")
    expect(page.locator(".note").last).to_contain_text("the seed made no difference")


def test_every_setting_has_a_line_of_help(page):
    helps = page.locator("#settings :is(input, textarea)").evaluate_all(
        "fields => fields.map(field => document.getElementById(field.getAttribute('aria-describedby')).textContent)"
    )
    assert len(helps) > 20 and all(text.endswith(".") for text in helps)
    expect(page.locator("#repetition_penalty")).to_have_attribute("placeholder", "1")


def test_thinking_and_tool_calls_are_shown_as_such(browser, tmp_path):
    with serve(model=write_model(tmp_path / "model")) as server, open_page(browser, server) as page:
        tools = [{"type": "function", "function": {"name": "exec_command", "parameters": PARAMETERS}}]
        send(page, "Read the note.", tools=json.dumps(tools))
        expect(page.get_by_role("group", name="Thinking")).to_contain_text("I need the note.")
        expect(page.get_by_role("group", name="Tool call")).to_contain_text("cat note.txt")
        expect(page.locator(".call code")).to_have_text('exec_command({"cmd": "cat note.txt"})')
        page.get_by_label("Result of exec_command").fill("Buy milk.")
        screenshot(page, "tools")
        with page.expect_request("**/completions") as sent:
            press(page, "Send results")
        _, call, result = sent.value.post_data_json["messages"]
        assert call["reasoning"] == "I need the note."
        assert result == {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "Buy milk."}
        assert text_of(finish(page)) == SECOND_TURN[1]


@pytest.mark.parametrize("seed", ["", "-1", str(2**64 - 1)])
def test_replay_and_curl_repeat_a_completion(page, seed):
    page.get_by_label("Completion").check()
    text = text_of(send(page, 'It\'s `$HOME`, "she" said\\ and', seed=seed, max_tokens=12))
    press(page, "Replay")
    expect(page.locator(".note")).to_contain_text("tokens and logprobs")
    press(page, "Copy as curl")
    command = page.text_content(".curl")
    # The page writes to the clipboard asynchronously.
    wait_until(lambda: page.evaluate("navigator.clipboard.readText()") == command)
    events = subprocess.check_output(["bash", "-c", command], text=True).split("\n\n")[:-2]
    assert "".join(json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events) == text


def test_a_replay_that_is_stopped_or_fails_or_differs_leaves_the_answer(page):
    tokens = send(page, "Tell me a story.", seed=1, max_tokens=8)
    first = text_of(tokens)
    hold_requests(page)
    press(page, "Replay")
    page.click("#stop")
    expect(page.locator(".note")).to_contain_text("was stopped before its end")
    page.route("**/completions", lambda route: route.abort())
    press(page, "Replay")
    expect(page.locator(".note")).to_contain_text("failed before its end")
    assert text_of(tokens) == first and "draw" in why(page, tokens.first)

    def reseed(route):
        route.continue_(post_data=route.request.post_data_json | {"seed": 2, "temperature": 5})

    page.route("**/completions", reseed)
    press(page, "Replay")
    expect(page.locator(".note").first).to_contain_text("differs from position")
    assert text_of(page.locator(".answer").first.locator(".token")) == first != text_of(tokens)


def test_switching_modes_and_reloading_lose_nothing(page):
    answer = text_of(send(page, "Hello", seed=1, max_tokens=8, top_k=7))
    page.fill("#prompt", "half a thought")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.click("#clear")
    page.get_by_label("Completion").check()
    completion = text_of(send(page, "Once upon"))
    for _ in range(2):
        expect(page.locator("#prompt")).to_have_value("Once upon")
        assert text_of(page.locator(".token:visible")) == completion
        page.get_by_label("Chat").check()
        expect(page.locator("#prompt")).to_have_value("half a thought")
        expect(page.locator("#top_k")).to_have_value("7")
        assert text_of(finish(page)) == answer and "of 7 tokens" in why(page, finish(page).first)
        page.get_by_label("Completion").check()
        page.reload()


def test_a_reload_keeps_a_running_answer_and_an_unanswered_prompt(page):
    start(page, "Count.", seed=1, **ENDLESS)
    expect(page.locator(".token").nth(5)).to_be_visible()
    page.reload()
    expect(page.locator(".summary")).to_contain_text("broken off")
    press(page, "Replay")
    expect(page.locator(".note")).to_contain_text(f"the same {page.locator('.token').count()} tokens")
    hold_requests(page)
    start(page, "Unanswered")
    expect(page.locator(".user")).to_have_count(2)
    page.reload()
    expect(page.locator("#prompt")).to_have_value("Unanswered")


def test_a_full_storage_drops_only_traces_and_a_replay_restores_them(page):
    text = text_of(send(page, "Tell me a story.", seed=1, max_tokens=20))
    page.evaluate("""() => {
        let size = 0;
        for (let step = 1 << 23; step > 0; step >>= 1) {
            try { sessionStorage.setItem("filler", "x".repeat(size + step)); size += step; } catch {}
        }
        sessionStorage.setItem("filler", "x".repeat(size - 10000));
    }""")
    page.reload()
    tokens = finish(page)
    tokens.first.click()
    expect(page.locator("#details")).to_contain_text("no room")
    press(page, "Replay")
    assert text_of(finish(page)) == text and "draw" in why(page, tokens.first)


def test_stopping_before_the_first_token_keeps_both_prompts(page):
    hold_requests(page)
    start(page, "First")
    expect(page.locator("#prompt")).to_have_value("")
    page.fill("#prompt", "Second")
    page.click("#stop")
    expect(page.locator("#prompt")).to_have_value("First\n\nSecond")


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_a_refused_request_keeps_the_prompt_and_the_last_output(page, mode):
    page.get_by_label(mode, exact=True).check()
    text = text_of(send(page, "Hello", seed=1, max_tokens=4))
    assert text_of(send(page, "Again", top_p=2)) == text
    expect(page.locator("#error")).to_contain_text("top_p")
    expect(page.locator("#prompt")).to_have_value("Again")


def test_other_fields_are_never_ignored_in_silence(page):
    send(page, "Hello", max_tokens=2, extra='{"temprature": 0}')
    expect(page.locator(".warning")).to_contain_text('ignored "temprature"')
    for extra, message in [
        ('{"type": "object", "properties": {}}', "looks like a JSON schema"),
        ('{"max_tokens": 3}', "Both the form and Other fields set max_tokens"),
        ('{"stream": false}', "cannot set stream"),
        ("{", "must be JSON"),
    ]:
        send(page, "Hello", extra=extra)
        expect(page.locator("#error")).to_contain_text(message)
        expect(page.locator("#prompt")).to_have_value("Hello")


def test_on_a_phone_one_tap_sends_after_the_key_and_a_wrong_key_is_named(browser):
    with serve(key="sesame") as server, open_page(browser, server, PHONE) as page:
        expect(page.locator("#error")).to_contain_text("needs its API key")
        page.fill("#prompt", "Say hello in one word.")
        place = page.locator("#send").bounding_box()
        for key, result in [("barley", "#error:has-text('key is wrong')"), ("sesame", ".token")]:
            page.locator("#key").clear()
            page.locator("#key").press_sequentially(key)
            page.touchscreen.tap(place["x"] + 10, place["y"] + 10)
            expect(page.locator(result).first).to_be_visible()
            assert page.locator("#send").bounding_box() == place
            page.locator("#stop").dispatch_event("click")
            finish(page)
        press(page, "Copy as curl")
        assert "sesame" not in page.text_content(".curl")
        page.reload()
        assert "sesame" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_on_a_phone_the_trace_and_stop_stay_in_view(browser):
    with serve(name=MODEL) as server, open_page(browser, server, PHONE) as page:
        page.tap("#toggle-settings")
        set_fields(page, seed=1, temperature=0.8, top_p=0.9, **ENDLESS)
        screenshot(page, "narrow-settings")
        place = page.locator("#stop").bounding_box()
        start(page, "Tell me a long story about a dog.")
        token = page.locator(".token").nth(200)
        expect(token).to_be_attached()
        assert page.evaluate("document.getElementById('turns').scrollTop") > 0
        token.tap()
        for part in [token, page.locator("#why"), page.locator("tr.chosen th"), page.locator("#stop")]:
            expect(part).to_be_in_viewport()
        assert page.locator("#stop").bounding_box() == place
        page.tap("#stop")
        expect(page.locator(".summary")).to_contain_text("stopped by you")
        screenshot(page, "narrow")
        page.locator("#candidates button").first.tap()
        expect(page.locator("#inspector")).to_be_hidden()
        expect(page.locator(".answer").nth(1).locator(".tokens")).to_be_in_viewport()


@pytest.mark.parametrize("stop, cut", [("of France", "of France"), ("apita", "apital")])
def test_text_that_the_answer_lacks_is_marked(page, client, stop, cut):
    prompt = "What is the capital of France?"
    whole = text_of(send(page, prompt, temperature=0))
    assert whole == chat(client, prompt, temperature=0).message.content
    expect(page.locator(".token").last).to_have_attribute("data-mark", "<|im_end|>")

    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#clear")
    shown = text_of(send(page, prompt, extra=json.dumps({"stop": [stop]})))
    assert text_of(page.locator(".token del")) == cut
    assert shown.removesuffix(cut) == chat(client, prompt, temperature=0, stop=[stop]).message.content
    expect(page.locator(".summary")).to_contain_text(f'ended at the stop "{stop}"')


def test_a_server_that_dies_or_is_down_is_described_in_words(browser):
    with serve() as server, open_page(browser, server) as page:
        start(page, "Count.", **ENDLESS)
        expect(page.locator(".token").nth(3)).to_be_visible()
        server.process.kill()
        expect(page.locator("#error")).to_contain_text("The connection broke before the answer was complete")
        expect(page.locator(".summary")).to_contain_text("broken off by an error")
        assert send(page, "Again").count() > 3
        expect(page.locator("#error")).to_contain_text("cannot be reached")
        expect(page.locator("#prompt")).to_have_value("Again")


@pytest.mark.parametrize("status, message", [(502, "A proxy answered .* 502"), (200, "login page")])
def test_a_proxys_page_is_described_in_words(page, status, message):
    page.route("**/completions", lambda route: route.fulfill(status=status, content_type="text/html", body=MARKUP))
    send(page, "Hello")
    expect(page.locator("#error")).to_contain_text(re.compile(message))


def test_the_keyboard_alone_reaches_tokens_and_candidates(page):
    set_fields(page, seed=1, max_tokens=6)
    page.fill("#prompt", "Tell me a story.")
    for key in ["Tab", "Enter"]:
        page.keyboard.press(key)
    tokens = finish(page)
    expect(page.locator("#prompt")).to_be_focused()
    expect(page.locator("#keys")).to_contain_text("← and → move between tokens")
    # The answer's three buttons lie between the prompt and its tokens.
    for key in [*["Shift+Tab"] * 4, "ArrowRight", "ArrowRight"]:
        page.keyboard.press(key)
    expect(tokens.nth(2)).to_be_focused()
    expect(page.locator("#why")).to_contain_text(json.dumps(tokens.nth(2).text_content()))
    for key in ["Enter", "Enter"]:
        page.keyboard.press(key)
    expect(page.locator(".summary")).to_have_count(2)
    page.keyboard.press("Escape")
    expect(page.locator(".token").nth(2)).to_be_focused()


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_an_answer_that_ends_inside_a_character_shows_a_replacement_character(page, mode):
    page.get_by_label(mode, exact=True).check()
    token = send(page, "Hello", seed=1, max_tokens=1, choices="𠮷")
    assert token.all_text_contents() == ["\ufffd"] and "bytes f0" in why(page, token)


def test_text_is_never_rendered_as_html(page):
    tokens = send(page, MARKUP, choices=MARKUP, extra=json.dumps({MARKUP: 1}))
    for _ in range(2):
        assert text_of(tokens) == MARKUP and "<" in why(page, tokens.first)
        expect(page.locator(".user")).to_have_text(MARKUP)
        expect(page.locator(".warning")).to_contain_text(MARKUP)
        assert page.locator("img, b").count() == 0
        page.reload()
