"""The page at `/`, in a real browser."""

import pytest

from tests.browser import CHROMIUM, Browser
from tests.frontend.http.servers import ENDLESS, SLOW, Server, on_core, say
from tests.processes import Core, wait_until

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="the page's tests need `chromium` on PATH")

MARKUP = "<img/src=x/onerror=alert(1)><b>é€😀</b>&amp;</script>"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def chat(browser, text):
    """The reply, and the note under it."""
    before = len(browser.each(".assistant"))
    browser.enter("#prompt", text)
    wait_until(lambda: len(browser.each(".assistant:not(.pending)")) > before)
    return browser.each(".assistant .content")[-1], browser.each(".assistant .note")[-1]


def test_charts_follow_each_core_and_all_text_stays_text(browser, fake_core, new_address):
    with (
        Core.fake(new_address()) as second,
        Server.on(fake_core, "--connect", second.address, "--served-model-name", MARKUP) as server,
    ):
        browser.open(server.url)
        wait_until(lambda: browser.each("#summary") == ["2 of 2 ready"])
        with server.stream(on_core(1), **ENDLESS, n=3):
            loads = "figure:nth-child(2) strong"
            wait_until(lambda: browser.each(loads) == ["0 / 0", "3 / 0"])
            heights = ("figure:first-child .area", "it.getBBox().height > 0")
            wait_until(lambda: browser.each(*heights) == [False, True])

        assert chat(browser, say(MARKUP))[0] == MARKUP
        assert browser.each(".user .content") == [say(MARKUP)]
        assert browser.each("#model") == [MARKUP] and browser.each("body img, body b") == []
        assert browser.seen("Runtime.exceptionThrown") == browser.seen("Log.entryAdded") == []
        asked = {each["request"]["url"] for each in browser.seen("Network.requestWillBeSent")}
        assert asked == {server.url + path for path in ("/", "/status", "/v1/chat/completions")}

        second.kill()
        wait_until(lambda: browser.each(".core .badge") == ["ready", "down"])
        assert "exited" in browser.each(".reason")[1]
    wait_until(lambda: browser.each("#summary") == ["No answer"])


def test_a_chat_remembers_outlives_an_error_and_can_be_stopped(browser, server, fake_core):
    browser.open(server.url, width=360, height=740, scheme="dark")
    assert chat(browser, say("one"))[0] == "one"
    assert "maximum context length" in chat(browser, "x€" * 4000)[1]
    assert chat(browser, "again")[0] == "one"  # the first message is still in the prompt
    assert browser.evaluate("document.documentElement.scrollWidth") == 360

    browser.each("#clear", "it.click()")
    browser.enter("#prompt", SLOW)
    wait_until(lambda: any(browser.each(".pending .content")))
    browser.each("#send", "it.click()")
    wait_until(lambda: browser.each(".assistant .note") == ["Stopped"])
    fake_core.wait_until_idle()


def test_the_browser_refuses_to_run_or_load_anything_else(browser, server):
    browser.open(server.url)
    with pytest.raises(AssertionError, match="TrustedHTML"):
        browser.evaluate("document.body.innerHTML = '<b>'")
    browser.evaluate(f"void fetch('http://localhost:{server.port}/health').catch(() => {{}})")
    wait_until(lambda: browser.each("h1") and "connect-src" in str(browser.seen("Log.entryAdded")))


def test_with_a_key_the_page_holds_nothing_until_it_is_given(browser, fake_core, server):
    with Server.on(fake_core, "--api-key", "sés€me", "--served-model-name", "hush") as guarded:
        assert guarded.get("/").raw == server.get("/").raw
        browser.open(guarded.url)
        wait_until(lambda: browser.each("#unlock", "it.hidden") == [False])
        browser.enter("#key", "wrong")
        wait_until(lambda: browser.each("#key-note") == ["The server refused that key."])
        assert browser.each("#model") == [""]
        browser.enter("#key", "sés€me")
        wait_until(lambda: browser.each("#model") == ["hush"])
        assert chat(browser, say("in"))[0] == "in"
        assert browser.evaluate("localStorage.length + sessionStorage.length") == 0
