"""Headless Chromium, driven over its DevTools pipe. It can reach nothing but 127.0.0.1."""

import base64
import contextlib
import json
import os
import shutil
import signal
import subprocess
from itertools import count

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
]
if os.geteuid() == 0:
    FLAGS.append("--no-sandbox")  # without which it does not start as root


class Browser(subprocess.Popen):
    """One tab at a time. Leaving the `with` block ends it."""

    def __init__(self, profile):
        # Chromium reads commands from descriptor 3 and answers on 4.
        wiring = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
        super().__init__(
            [*wiring, CHROMIUM, *FLAGS, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            process_group=0,
        )
        self.events = []
        self._ids, self._unread, self._tab = count(), b"", {}
        self._target = None

    def command(self, method, **params):
        message = {"id": next(self._ids), "method": method, "params": params} | self._tab
        self.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != message["id"]:
            self.events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, event):
        return [each["params"] for each in self.events if each["method"] == event]

    def open(self, url, width=1280, height=720, scheme="light", script=""):
        """In a new tab, with a touch screen if it is narrow. `script` runs before the page's."""
        self._replace_tab()
        phone = width < 600
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": phone}
        self.command("Emulation.setDeviceMetricsOverride", **screen)
        self.command("Emulation.setTouchEmulationEnabled", enabled=phone)
        preference = {"name": "prefers-color-scheme", "value": scheme}
        self.command("Emulation.setEmulatedMedia", features=[preference])
        self.command("Page.addScriptToEvaluateOnNewDocument", source=script)
        self._load("Page.navigate", url=url)

    def reload(self):
        self._load("Page.reload")

    def evaluate(self, expression):
        reply = self.command("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression="it.textContent"):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(it=>{expression})")

    def shown(self, selector):
        """The text of each match that is displayed and has some."""
        texts = self.each(selector, "it.checkVisibility() && it.textContent")
        return list(filter(None, texts))

    def fill(self, selector, text):
        """Paste over what a field holds."""
        self.each(selector, "it.focus() ?? it.select()")
        self.command("Input.insertText", text=text)

    def enter(self, selector, text):
        """Fill a field, and press Enter."""
        self.fill(selector, text)
        key = {"key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13}
        self.command("Input.dispatchKeyEvent", type="keyDown", **key)

    def click(self, selector, times=1):
        """With the mouse, so that each click goes to whatever is then at that place."""
        boxes = self.each(selector, "it.getBoundingClientRect().toJSON()")
        [box] = [box for box in boxes if box["width"]]
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for number in range(1, times + 1):
            for kind in ("mousePressed", "mouseReleased"):
                press = {"type": kind, "button": "left", "clickCount": number}
                self.command("Input.dispatchMouseEvent", **press, **place)

    def screenshot(self):
        return base64.b64decode(self.command("Page.captureScreenshot")["data"])

    def _replace_tab(self):
        old, self._tab = self._target, {}
        self._target = self.command("Target.createTarget", url="about:blank")
        if old:
            self.command("Target.closeTarget", **old)
        self._tab = self.command("Target.attachToTarget", flatten=True, **self._target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.command(f"{domain}.enable")

    def _load(self, method, **params):
        self.events.clear()
        self.command(method, **params)
        while not self.seen("Page.loadEventFired"):
            self.events.append(self._receive())

    def _receive(self):
        while b"\0" not in self._unread:
            piece = self.stdout.read(2**16)
            assert piece, "Chromium has exited"
            self._unread += piece
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def __exit__(self, *exception):
        self.stdin.close()  # on which it exits, and removes its temporary files
        try:
            self.wait(10)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            super().__exit__(*exception)
