import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _slacks_objection(body):
    if not body.get("text"):
        return "no_text"
    sections = [block["text"]["text"] for block in body.get("blocks", ())]
    fits = len(body["text"]) <= 4000 and all(1 <= len(text) <= 3000 for text in sections)
    return None if fits and len(sections) <= 50 else "invalid_payload"


class Receiver:
    """Takes any JSON. ``failures`` come first, each a status or (status, text, headers).

    It takes a message at once, and answers after ``delay_s``, with ``trickle_s`` for each byte.
    """

    def __init__(self, port=0):
        self.messages, self.requests, self.failures = [], [], []
        self.tries, self.delay_s, self.trickle_s = 0, 0, 0
        self._closed = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                raw = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.tries += 1
                body = json.loads(raw)
                failures = receiver.failures
                answer = failures.pop(0) if failures else receiver.answer(self, raw, body)
                status, text, headers = (answer, "", {}) if isinstance(answer, int) else answer
                fields = {**headers, "Content-Length": len(text.encode())}.items()
                lines = [f"HTTP/1.0 {status} -", *(f"{name}: {value}" for name, value in fields)]
                reply = "\r\n".join([*lines, "", text]).encode()
                step = 1 if receiver.trickle_s else len(reply)
                receiver._closed.wait(receiver.delay_s)
                with contextlib.suppress(OSError):  # the sender has given up
                    for at in range(0, len(reply), step):
                        self.wfile.write(reply[at : at + step])
                        receiver._closed.wait(receiver.trickle_s)

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/services/secret"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def serve_tls(self, context):
        plain = self._server.get_request

        def get_request():
            connection, address = plain()
            return context.wrap_socket(connection, server_side=True), address

        self._server.get_request = get_request
        self.url = self.url.replace("http", "https")

    def answer(self, request, raw, body):
        answer = self.judge(body)
        if answer[0] == 200:
            self.requests.append((request.headers, raw))
            self.messages.append(body)
        return answer

    def judge(self, body):
        return 200, "ok", {}

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()


class SlackReceiver(Receiver):
    """An incoming webhook, with Slack's limits on size and rate. Breaking one fails the test."""

    def __init__(self, clock=time.time, port=0):
        super().__init__(port)
        self._clock, self._taken_at, self._objections = clock, None, []

    def judge(self, body):
        if objection := _slacks_objection(body):
            self._objections.append(objection)
            return 400, objection, {}
        if self._taken_at is not None and self._clock() - self._taken_at < 1:
            self._objections.append("rate_limited")
            return 429, "rate_limited", {"Retry-After": 1}
        self._taken_at = self._clock()
        return super().judge(body)

    def close(self):
        super().close()
        assert not self._objections


def api_error(word):
    return 200, json.dumps({"ok": False, "error": word}), {}


class SlackApi(SlackReceiver):
    """The Web API's chat.postMessage and chat.update, in a workspace with one channel.

    ``messages`` are as they read now, each with its ``ts``, and a reply with its ``thread_ts``.
    """

    TOKEN, CHANNEL, CHANNEL_ID = "xoxb-1-2-s3cr3t", "#training", "C024BE91L"

    def __init__(self, clock=time.time):
        super().__init__(clock)
        self.url = self.url.replace("/services/secret", "/api")
        self.edited_at, self.is_member = [], True

    @property
    def variables(self):
        return {
            "STALLWATCH_SLACK_BOT_TOKEN": self.TOKEN,
            "STALLWATCH_SLACK_CHANNEL": self.CHANNEL,
            "STALLWATCH_SLACK_API_URL": self.url,
        }

    @property
    def threads(self):
        """The texts of each: its first message, and then its replies."""
        return [
            [m["text"] for m in self.messages if first["ts"] in (m["ts"], m.get("thread_ts"))]
            for first in self.messages
            if "thread_ts" not in first
        ]

    def answer(self, request, raw, body):
        methods = {"/api/chat.postMessage": self._post, "/api/chat.update": self._update}
        if request.path not in methods:
            return api_error("unknown_method")
        if request.headers["Authorization"] != f"Bearer {self.TOKEN}":
            return api_error("invalid_auth" if request.headers["Authorization"] else "not_authed")
        if objection := _slacks_objection(body):
            self._objections.append(objection)
            return api_error(objection)
        return methods[request.path](body)

    def _post(self, body):
        if body["channel"] not in (self.CHANNEL, self.CHANNEL_ID):
            return api_error("channel_not_found")
        if not self.is_member:
            return api_error("not_in_channel")
        if (verdict := self.judge(body))[0] == 429:
            return 429, api_error("ratelimited")[1], verdict[2]
        message = {**body, "ts": f"1700000000.{self.tries:06}"}
        if self._find(body.get("thread_ts")) is None:
            message.pop("thread_ts", None)  # a reply to a deleted message lands in the channel
        self.messages.append(message)
        return self._ok(message)

    def _update(self, body):
        if body["channel"] != self.CHANNEL_ID:  # here, a name will not do
            return api_error("channel_not_found")
        if (message := self._find(body["ts"])) is None:
            return api_error("message_not_found")
        self.edited_at.append(self._clock())
        if sum(at > self._clock() - 60 for at in self.edited_at) > 50:
            self._objections.append("ratelimited")
            return 429, api_error("ratelimited")[1], {"Retry-After": 30}
        message.update({name: body[name] for name in ("text", "blocks") if name in body})
        return self._ok(message)

    def _find(self, ts):
        return next((message for message in self.messages if message["ts"] == ts), None)

    def _ok(self, message):
        answer = {"ok": True, "channel": self.CHANNEL_ID, "ts": message["ts"], "message": message}
        return 200, json.dumps(answer), {}
