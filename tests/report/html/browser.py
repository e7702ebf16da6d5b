"""Drives Chromium through its DevTools pipe, which needs no driver and opens no port."""

import json
import os
import select
import signal
import subprocess
from contextlib import suppress

HOSTILE = "\"'></td></title></script><img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
"""A name that would run a script if any part of a page took it for markup."""
PATIENCE_S = 60
# Chromium reads commands from descriptor 3 and answers on 4.
WITH_PIPES = 'exec "$@" --remote-debugging-pipe 3<&0 4>&1 </dev/null >/dev/null 2>&1'


class Browser:
    def __init__(self, command):
        self.process = subprocess.Popen(
            ["sh", "-c", WITH_PIPES, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.events, self._unread, self._sent, self._session = [], b"", 0, {}

    def __enter__(self):
        try:
            target = self.call("Target.createTarget", url="about:blank")
            self._session = self.call("Target.attachToTarget", flatten=True, **target)
            for domain in ("Page", "Runtime", "Log", "Network"):
                self.call(f"{domain}.enable")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()

    def call(self, method, **params):
        self._sent += 1
        message = {"id": self._sent, "method": method, "params": params, **self._session}
        os.write(self.process.stdin.fileno(), json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != self._sent:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def open(self, path, width=1200):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
        self.events.clear()
        assert "errorText" not in self.call("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        """Of the matching elements that are displayed."""
        return self.evaluate(f"{self._displayed(selector)}.map(element => element.textContent)")

    def boxes(self, selector):
        return self.evaluate(f"{self._displayed(selector)}.map(element => element.getBoundingClientRect().toJSON())")

    def click(self, selector, text):
        """With the mouse, so that a covered or hidden element does not pass."""
        x, y = self.evaluate(
            f"""(element => {{
                element.scrollIntoView({{block: "center", inline: "center"}});
                const box = element.getBoundingClientRect();
                return [box.x + box.width / 2, box.y + box.height / 2];
            }})({self._displayed(selector)}.find(element => element.textContent === {json.dumps(text)}))"""
        )
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    @property
    def requests(self):
        """Since the page was opened."""
        urls = (event["request"]["url"] for event in self._seen("Network.requestWillBeSent"))
        return [url for url in urls if not url.startswith("data:")]

    @property
    def console(self):
        """Everything logged or thrown since the page was opened, refusals by its security policy included."""
        self.evaluate("0")
        return self._seen("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown")

    def _displayed(self, selector):
        return f"[...document.querySelectorAll({json.dumps(selector)})].filter(e => e.getClientRects().length)"

    def _seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self.process.stdout], [], [], PATIENCE_S)[0], "the browser does not answer"
            chunk = os.read(self.process.stdout.fileno(), 1 << 20)
            assert chunk, "the browser has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]
