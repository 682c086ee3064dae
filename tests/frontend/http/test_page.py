"""The page at `/`, in a real browser."""

import json

import pytest

from tests.browser import CHROMIUM, Browser
from tests.frontend.http.servers import ENDLESS, SLOW, Server, ask, on_core, say
from tests.frontend.http.test_several_models import item, write_config
from tests.processes import Core, wait_until
from tests.thinking_template import THINKING_TEMPLATE

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="the page's tests need `chromium` on PATH")

MARKUP = "<img/src=x/onerror=alert(1)><b>é€😀</b>&amp;</script>"
CONTEXT = 4096  # the fake core's. Each "x" is a token.
LONG = SLOW + say("x" * 1500)  # its reply outlasts a test, and holds no Markdown
THOUGHTFUL = say("<think>\nLet me *see*.\n</think>\n\nIt is **4**.")
PHONE = {"width": 390, "height": 664, "scheme": "dark"}

FED_BY_HAND = """{
  const original = fetch;
  window.fetch = async (path, options) => {
    if (path !== "v1/chat/completions") return original(path, options);
    const start = (stream) => {
      window.feed = (line) => stream.enqueue(new TextEncoder().encode(line + "\\n\\n"));
      options.signal.onabort = () => stream.error();
    };
    return new Response(new ReadableStream({ start }));
  };
}"""
"""A script after which a reply's events are the lines that are given to `feed`."""


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def browser(chromium, fake_core):
    yield chromium
    assert chromium.seen("Runtime.exceptionThrown") == []
    fake_core.wait_until_idle()  # the page has hung up on whatever it stopped


@pytest.fixture
def page(browser, server):
    browser.open(server.url)
    return browser


@pytest.fixture(scope="module")
def admin_server(fake_core):
    with Server.on(fake_core, "--enable-admin-api") as server:
        yield server


@pytest.fixture(scope="module")
def thinking_server(fake_core, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(THINKING_TEMPLATE)
    with Server.on(fake_core, "--chat-template", template) as server:
        yield server


@pytest.fixture
def admin(admin_server):
    def call(path, **body):
        assert admin_server.post(path, body).status == 200

    yield call
    call("/wake_up")
    call("/resume")


def wait_for_ending(browser):
    wait_until(lambda: not browser.shown("#stop"))


def chat(browser, text):
    """Send a message, and return every reply that is on screen once it has ended."""
    browser.fill("#prompt", text)
    browser.click("#send")
    wait_for_ending(browser)
    return browser.shown(".assistant .content")


def begin_long_reply(browser, question=SLOW):
    browser.enter("#prompt", question)
    wait_until(lambda: browser.shown(".pending .content"))


def draft(browser):
    return browser.each("#prompt", "it.value")[0]


def problem(browser):
    [text] = browser.shown("#problem")
    return text


def last_note(browser):
    return browser.shown(".assistant .note")[-1]


def sent(browser):
    """The bodies of the chat requests since the page was loaded."""
    requests = [each["request"] for each in browser.seen("Network.requestWillBeSent")]
    return [json.loads(each["postData"]) for each in requests if "/chat/" in each["url"]]


def contents(body):
    return [message["content"] for message in body["messages"]]


def sampling(body):
    return body["temperature"], body["repetition_penalty"]


def altering(path, statement):
    """A script that changes the `body` of each of the server's answers to `path`."""
    return f"""{{
      const original = fetch;
      window.fetch = async (path, options) => {{
        const response = await original(path, options);
        if (path !== {path!r}) return response;
        const body = await response.json();
        {statement};
        return Response.json(body);
      }};
    }}"""


def test_it_follows_each_core_and_then_a_lost_server(browser, fake_core, new_address):
    with (
        Core.fake(new_address()) as second,
        Server.on(fake_core, "--connect", second.address, "--served-model-name", MARKUP) as server,
    ):
        browser.open(server.url)
        wait_until(lambda: browser.each("#summary") == ["2 of 2 serving"])
        with server.stream(on_core(1), **ENDLESS, n=3):
            loads = "figure:nth-child(2) strong"
            wait_until(lambda: browser.each(loads) == ["0 / 0", "3 / 0"])
            heights = ("figure:first-child .area", "it.getBBox().height > 0")
            wait_until(lambda: browser.each(*heights) == [False, True])
        assert browser.each("#model") == [MARKUP] and browser.each("body img, body b") == []

        second.kill()
        wait_until(lambda: browser.each(".core .badge") == ["serving", "down"])
        assert "exited" in browser.each(".reason")[1]
        assert browser.each("#summary") == ["1 of 2 serving"]
        begin_long_reply(browser)

    wait_for_ending(browser)
    assert last_note(browser) == "Incomplete. The connection to the server was lost."
    wait_until(lambda: browser.each("#summary") == ["No answer"])
    assert browser.each(".core .badge") == ["unknown"] * 2
    assert not any(map(str.isdigit, "".join(browser.each("figure strong"))))
    chat(browser, "Anyone?")
    assert problem(browser).startswith("The server does not answer.")
    assert draft(browser) == "Anyone?"


def test_all_text_stays_text_and_only_this_server_is_called(page, server):
    assert chat(page, say(MARKUP)) == [MARKUP]
    assert page.seen("Log.entryAdded") == []
    asked = {each["request"]["url"] for each in page.seen("Network.requestWillBeSent")}
    assert all(url.startswith(server.url + "/") for url in asked)
    page.reload()
    assert page.shown(".content") == [say(MARKUP), MARKUP]
    assert page.each("body img, body b") == []


def test_an_answer_is_markdown_that_calls_nobody_and_a_question_is_not(page, server):
    image, link = f"{server.url}/image.png", f"{server.url}/link"
    question = say(f"# Hi\n- ![a]({image})\n- [b]({link}) [c](javascript:alert(1))")
    chat(page, question)
    for _ in range(2):
        assert page.shown(".content h3, .content li") == ["Hi", "a", "b [c](javascript:alert(1))"]
        assert page.each("a", "[it.href, it.target, it.rel]") == [
            [url, "_blank", "noopener noreferrer"] for url in (image, link)
        ]
        assert page.shown(".user .content") == [question]
        asked = {each["request"]["url"] for each in page.seen("Network.requestWillBeSent")}
        assert not asked & {image, link} and page.seen("Log.entryAdded") == []
        page.reload()
    assert server.get("/").headers["X-DNS-Prefetch-Control"] == "off"


def test_a_thought_is_kept_apart_on_screen_and_in_the_history(browser, thinking_server):
    browser.open(thinking_server.url)
    assert chat(browser, THOUGHTFUL) == ["It is 4."]
    browser.reload()
    assert browser.shown(".thought summary, .reasoning") == ["Thought"]
    browser.click(".thought summary")
    assert browser.shown(".reasoning") == ["Let me see."]

    assert chat(browser, say("No thought."))[-1] == "No thought."
    assert browser.shown(".thought summary") == ["Thought"]
    chat(browser, say("Again."))
    thoughtful, plain = sent(browser)[-1]["messages"][1::2]
    assert thoughtful["reasoning_content"].strip() == "Let me *see*."
    assert thoughtful["content"].strip() == "It is **4**."
    assert plain == {"role": "assistant", "content": "No thought."}


def test_a_thought_is_open_until_the_answer_begins_and_keep_alives_are_passed_over(browser, server):
    def stream(**delta):
        chunk = {"choices": [{"delta": delta, "finish_reason": None}]}
        browser.evaluate(f"feed({json.dumps(f'data: {json.dumps(chunk)}')})")

    browser.open(server.url, script=FED_BY_HAND)
    browser.enter("#prompt", "Hi")
    wait_until(lambda: browser.evaluate("'feed' in window"))
    for line in (": keep-alive", 'data: {"choices": []}', "data: {}"):
        browser.evaluate(f"feed({line!r})")
    stream(reasoning="Hmm")
    stream(content="\n\n")
    wait_until(lambda: browser.shown(".thought summary, .reasoning") == ["Thinking…", "Hmm"])
    stream(content="So")
    wait_until(lambda: browser.shown(".assistant .content") == ["So"])
    assert browser.shown(".thought summary, .reasoning") == ["Thought"]

    browser.click(".thought summary")
    stream(content=" yes")
    wait_until(lambda: browser.shown(".assistant .content") == ["So yes"])
    assert browser.shown(".reasoning") == ["Hmm"]
    browser.click("#stop")


def test_a_thought_that_was_stopped_stays_open(browser, thinking_server):
    browser.open(thinking_server.url)
    browser.enter("#prompt", SLOW + say("<think>" + "x" * 1500))
    wait_until(lambda: browser.shown(".reasoning"))
    browser.click("#stop")
    wait_for_ending(browser)
    [thought] = browser.shown(".reasoning")
    browser.reload()
    assert browser.shown(".reasoning, .assistant .content") == [thought]
    assert last_note(browser) == "Incomplete. Stopped."


def test_the_browser_refuses_to_run_or_load_anything_else(page, server):
    with pytest.raises(AssertionError, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    page.evaluate(f"void fetch('http://localhost:{server.port}/health').catch(() => {{}})")
    wait_until(lambda: page.each("h1") and "connect-src" in str(page.seen("Log.entryAdded")))


def test_a_refused_message_goes_back_to_the_box_and_spoils_nothing(page):
    chat(page, say("one"))
    assert chat(page, "x" * 45_000) == ["one"]
    assert f"maximum context length is {CONTEXT}" in problem(page)
    assert draft(page) == "x" * 45_000
    assert page.shown(".user .content") == [say("one")]

    assert chat(page, "again") == ["one", "one"]  # the first message is still in the prompt
    assert page.shown("#problem, #context-note") == []


def test_a_reload_keeps_the_draft_the_settings_and_the_conversation(page):
    begin_long_reply(page, LONG)
    [begun] = page.shown(".assistant .content")
    page.click("#show-settings")
    typed = {"#system": "Be brief.", "#temperature": "0", "#prompt": "  half a\nthought"}
    for field, text in typed.items():
        page.fill(field, text)
    page.reload()
    assert page.each(", ".join(typed), "it.value") == list(typed.values())
    [cut] = page.shown(".assistant .content")
    assert cut.startswith(begun)
    assert last_note(page).startswith("Incomplete.")
    chat(page, say("two"))
    assert contents(sent(page)[0]) == ["Be brief.", LONG, cut, say("two")]


def test_without_storage_it_works_and_asks_before_it_is_left(browser, server):
    refuse = "Object.defineProperty(window, 'sessionStorage', {get() { throw new Error(); }})"
    leave = "dispatchEvent(new Event('beforeunload', {cancelable: true}))"
    browser.open(server.url, script=refuse)
    assert browser.evaluate(leave)
    assert chat(browser, say("one")) == ["one"]
    assert not browser.evaluate(leave)


def test_a_double_click_sends_once_and_stop_keeps_what_was_written(page, fake_core):
    page.fill("#prompt", LONG)
    page.click("#send", times=2)
    wait_until(lambda: page.shown(".pending .content"))
    page.enter("#prompt", say("next"))  # too early, so it stays in the box
    page.click("#stop", times=2)
    wait_for_ending(page)
    assert last_note(page) == "Incomplete. Stopped."
    assert len(sent(page)) == 1 and draft(page) == say("next")
    fake_core.wait_until_idle()

    on_screen = page.shown(".content")
    chat(page, say("next"))
    assert contents(sent(page)[1]) == [*on_screen, say("next")]


def test_a_new_chat_starts_afresh_and_can_be_undone(page):
    begin_long_reply(page)
    page.click("#clear", times=2)
    wait_until(lambda: page.shown("#restore"))
    assert page.shown(".content") == []
    page.click("#restore")
    assert page.shown(".user .content") == [SLOW]
    page.click("#clear")
    assert chat(page, say("two")) == ["two"]
    assert contents(sent(page)[-1]) == [say("two")]


def test_a_full_conversation_leaves_out_its_oldest_turns_and_says_so(page):
    long = [f"{'x' * 1100}{say(number)}" for number in range(4)]
    for question in long[:3]:
        chat(page, question)
    assert page.shown(".left-out, #context-note") == []
    assert chat(page, long[3]) == ["0", "1", "2", "3"]
    assert contents(sent(page)[-1]) == [long[1], "1", long[2], "2", long[3]]

    reply = "y" * 200  # the kept turns would fit beside its question, but not beside it too
    assert chat(page, "x" * 370 + say(reply))[-1] == reply
    page.reload()
    assert page.shown(".left-out .content") == [long[0], "0", long[1], "1"]
    assert "no longer sees the first 4 messages" in page.shown("#context-note")[0]


def test_a_reply_that_fills_the_context_is_incomplete_and_the_chat_goes_on(page):
    chat(page, "x" * (CONTEXT - 60))
    assert last_note(page).startswith("Incomplete. The reply reached the length limit")
    assert chat(page, say("Hi"))[-1] == "Hi"


def test_an_aborted_reply_is_incomplete_and_can_be_tried_again(browser, admin_server, admin):
    browser.open(admin_server.url)
    begin_long_reply(browser)
    admin("/pause", mode="abort")
    wait_for_ending(browser)
    assert last_note(browser).startswith("Incomplete. The server aborted the reply")
    admin("/resume")
    browser.click(".retry")
    wait_until(lambda: browser.shown(".pending .content"))
    assert browser.shown(".user .content") == [SLOW]
    assert [body["messages"] for body in sent(browser)] == [ask(SLOW)] * 2
    browser.click("#stop")


def test_a_paused_engine_is_shown_and_loses_no_message(browser, admin_server, admin):
    browser.open(admin_server.url)
    admin("/pause")
    wait_until(lambda: browser.each(".badge") == ["Paused", "paused"])
    assert browser.each(".badge", "it.dataset.tone") == ["wary", "wary"]
    reason = admin_server.get("/status").json["cores"][0]["reason"]
    assert reason in browser.shown("#engine-note")[0]

    browser.enter("#prompt", "first")
    browser.fill("#prompt", "second")
    browser.click("#stop")
    wait_for_ending(browser)
    assert draft(browser) == "first\n\nsecond" and browser.shown(".content") == []

    browser.enter("#prompt", "unanswered")
    browser.reload()
    assert draft(browser) == "unanswered" and browser.shown(".content") == []

    browser.enter("#prompt", say("at last"))
    admin("/resume")
    wait_for_ending(browser)
    assert browser.shown(".complete .content") == ["at last"]
    wait_until(lambda: not browser.shown("#engine-note"))


def test_a_sleeping_engine_is_shown_and_loses_no_message(browser, admin_server, admin):
    browser.open(admin_server.url)
    admin("/sleep", level=0)
    wait_until(lambda: browser.each(".badge") == ["Asleep", "asleep"])
    assert chat(browser, "Hi") == []
    assert "asleep" in problem(browser) and draft(browser) == "Hi"


def test_it_shows_a_stale_core_and_the_requests_that_wait_for_one(browser, server):
    stale = "Object.assign(body.cores[0], {activity: 'stale', reason: 'why'}); "
    stale += "body.models[0].waiting = 60"
    browser.open(server.url, script=altering("status", stale))
    wait_until(lambda: browser.each(".badge") == ["Stale", "stale"])
    note = "No core is serving. Core 0: why. 60 requests waiting for a core."
    assert browser.shown("#engine-note, .reason") == [note, "Why."]


def test_it_shows_an_unloaded_model_as_no_fault(browser, server):
    away = "Object.assign(body.cores[0], {state: 'unloaded', activity: null, reason: 'it loads'})"
    browser.open(server.url, script=altering("status", away))
    wait_until(lambda: browser.each(".badge") == ["Unloaded", "unloaded"])
    assert browser.shown("#engine-note") == ["It loads."]


def test_it_says_when_the_model_cannot_chat(browser, server):
    embedder = "body.data[0].supported_tasks = ['embed']"
    browser.open(server.url, script=altering("v1/models", embedder))
    assert "cannot chat" in wait_until(lambda: browser.shown("#engine-note"))[0]


def test_pasted_code_keeps_its_indent_and_blanks_are_not_sent(page):
    assert page.evaluate("document.activeElement.id") == "prompt"
    code = f"    if x:\n\treturn {say('ok')}\n"
    assert chat(page, " \n ") == []
    chat(page, code)
    assert [contents(body) for body in sent(page)] == [[code]]
    assert page.each(".user .content", "it.innerText") == [code]


def test_the_settings_are_sent_and_a_bad_one_is_pointed_out(page):
    chat(page, say("one"))
    page.click("#show-settings")
    page.fill("#system", "Be brief.")
    page.fill("#temperature", "0")
    page.fill("#repetition_penalty", "1.5")
    chat(page, say("two"))
    plain, tuned = sent(page)
    assert sampling(plain) == (0.3, 1.1) and plain["messages"] == ask(say("one"))
    assert sampling(tuned) == (0, 1.5)
    assert tuned["messages"][0] == {"role": "system", "content": "Be brief."}

    page.fill("#system", "x" * CONTEXT)
    chat(page, "Hi")
    assert "system prompt" in problem(page)

    page.fill("#temperature", "-1")
    page.click("#show-settings")
    page.enter("#prompt", "Hello")
    assert page.evaluate("document.activeElement.id") == "temperature"
    assert draft(page) == "Hello" and len(sent(page)) == 3


def test_a_temperature_that_the_model_advises_is_the_default(browser, server):
    advice = "body.data[0].sampling_defaults.temperature = 0.6"
    browser.open(server.url, script=altering("v1/models", advice))
    chat(browser, say("one"))
    assert sampling(sent(browser)[0]) == (0.6, 1)
    assert browser.each("#temperature", "it.placeholder") == ["0.6"]


def test_on_a_phone_the_box_stays_on_the_first_screen(browser, server):
    def fits():
        bottoms = browser.each(
            "#problem, #prompt, #send", "it.getBoundingClientRect().bottom + scrollY"
        )
        width = browser.evaluate("document.documentElement.scrollWidth")
        return max(bottoms) <= PHONE["height"] and width == PHONE["width"]

    browser.open(server.url, **PHONE)
    wait_until(lambda: browser.each(".core"))
    assert fits()
    browser.enter("#prompt", "a line")
    assert draft(browser) == "a line\n"
    chat(browser, say("x" * 400))
    chat(browser, say(f"```\n{'x' * 99}\n```\n{'|wide' * 20}\n|-|"))
    assert browser.each("#messages", "it.scrollWidth - it.clientWidth") == [0]
    browser.click("#show-settings")
    chat(browser, "x " * (CONTEXT // 2))
    assert problem(browser) and fits()


def test_the_log_keeps_its_end_in_view_unless_the_reader_has_scrolled_up(page):
    def at_end():
        return page.each("#messages", "it.scrollHeight - it.scrollTop - it.clientHeight")[0] < 2

    chat(page, say("x\n" * 40))
    assert at_end()
    page.click("#show-settings")
    wait_until(at_end)

    page.click("#clear")
    page.enter("#prompt", "x\n" * 40 + SLOW)
    wait_until(lambda: page.shown(".pending .content"))
    page.each("#messages", "it.scrollTop = 0")
    written = page.shown(".pending .content")
    wait_until(lambda: page.shown(".pending .content") != written)
    assert page.each("#messages", "it.scrollTop") == [0]
    page.click("#stop")


def test_with_a_key_the_page_holds_nothing_until_it_is_given(browser, fake_core, server):
    with Server.on(fake_core, "--api-key", "sés€me", "--served-model-name", "hush") as guarded:
        assert guarded.get("/").raw == server.get("/").raw
        browser.open(guarded.url)
        wait_until(lambda: browser.shown("#unlock"))
        assert browser.shown("[role=alert]") == []
        browser.enter("#key", "wrong")
        assert wait_until(lambda: browser.shown("[role=alert]"))[0].startswith("Wrong key.")
        assert browser.each("#key:focus", "it.ariaInvalid") == ["true"]
        assert browser.each("#model") == [""] and browser.shown("main") == []
        browser.enter("#key", "sés€me")
        wait_until(lambda: browser.each("#model") == ["hush"])
        assert chat(browser, say("in")) == ["in"]
        assert "sés" not in browser.evaluate("JSON.stringify([localStorage, sessionStorage])")

        browser.reload()
        wait_until(lambda: browser.shown("#unlock"))
        browser.enter("#key", "sés€me")
        assert wait_until(lambda: browser.shown(".assistant .content")) == ["in"]


def test_the_picker_offers_each_model_that_chats_once(browser, fake_core, embedder_core, tmp_path):
    models = item(embedder_core, "vectors"), item(fake_core, "a", "alias"), item(fake_core, MARKUP)
    with Server("--config", write_config(tmp_path, *models)) as server:
        browser.open(server.url)
        wait_until(lambda: browser.each("#summary") == ["3 of 3 serving"])
        assert browser.shown(".owner") == ["vectors", "a", MARKUP]
        assert browser.each("#choice option") == ["a", MARKUP] and not browser.shown("#engine-note")
        chat(browser, say("one"))
        browser.each("#choice", "(it.selectedIndex = 1, it.dispatchEvent(new Event('change')))")
        chat(browser, "two")
        assert [body["model"] for body in sent(browser)] == ["a", MARKUP]
        browser.reload()
        wait_until(lambda: browser.each("#choice", "it.value") == [MARKUP])
        assert browser.each("body img, body b") == []
