"""Headless Chromium, a tab of the web chat in it, and the parties at that tab's other end."""

import os
import select
import shutil
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from itertools import count

from playwright.sync_api import expect, sync_playwright

from qim_servers._wire import frames
from qim_servers._wire import qim_pb2 as pb
from qim_servers._wire.errors import unpack_error
from tests.stack.processes import token

_NAMES = "chromium", "chromium-browser", "google-chrome"
_FLAGS = [  # all but the first keep it from calling home
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_PATIENCE_S = 20
_LOOPBACK = "127.0.0.1"


def find_chromium():
    chosen = os.environ.get("QIM_TEST_CHROMIUM")
    names = [chosen] if chosen else _NAMES
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    raise FileNotFoundError(
        f"found no {' or '.join(names)}; run tests/install-chromium.sh, "
        "or set QIM_TEST_CHROMIUM to the path of Chromium or Chrome"
    )


@contextmanager
def chromium():
    """Playwright runs an event loop in this thread meanwhile, so `asyncio.run` would fail."""
    path = find_chromium()
    expect.set_options(timeout=1000 * _PATIENCE_S)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser,
    ):
        yield browser


class Tab:
    """`problems` collects uncaught errors and the console's, among them CSP violations."""

    def __init__(self, context, url):
        self.page = page = context.new_page()
        self.problems = []
        page.set_default_timeout(1000 * _PATIENCE_S)
        page.on("pageerror", lambda error: self.problems.append(str(error)))
        page.on("console", self._note)
        page.goto(url)
        self.draft = page.get_by_role("textbox", name="Message")
        self.bodies = page.locator(".message .body")
        self.rows = page.locator(".conversation")
        self.banner = page.locator("#banner")

    def _note(self, entry):
        refused = entry.text.startswith("WebSocket connection to")  # no page can silence this
        if entry.type in ("error", "warning") and not refused:
            self.problems.append(entry.text)

    def online(self):
        expect(self.page.locator("#my-state")).to_have_text("Online")
        return self

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def answer(self, text):
        self.page.locator("#answer").fill(text)
        self.page.keyboard.press("Enter")

    def row(self, conversation):
        return self.page.locator(f"#list [data-key='{conversation}'] .conversation")

    def badge(self, conversation):
        return self.row(conversation).locator(".badge")

    def send(self, *texts):
        for text in texts:
            self.draft.fill(text)
            self.draft.press("Enter")

    def act_on(self, text, tool):
        self.page.locator(".message", has_text=text).get_by_role("button", name=tool).click()


class Peer:
    """A user on a blocking socket, to set a scene and to see what the server holds."""

    def __init__(self, server, user, secret=None, device="peer"):
        self._socket = socket.create_connection((_LOOPBACK, server.port), _PATIENCE_S)
        self._decoder = frames.Decoder()
        self._ids = count(1)
        self._user = str(user)
        self.call(pb.AUTH, pb.Auth(token=token(user, secret), device=device))

    def call(self, opcode, request, reply=pb.Done):
        request_id = next(self._ids)
        self._socket.sendall(
            b"".join(frames.encode(opcode, request_id, request.SerializeToString())[1])
        )
        while data := self._socket.recv(1 << 16):
            for answer, answered_id, payload in list(self._decoder.feed(data)):
                if answer == pb.ERROR:
                    raise unpack_error(pb.Error.FromString(payload))
                if answered_id == request_id:
                    return reply.FromString(payload)
        raise ConnectionError("the server hung up")

    def send(self, conversation, text=None, **fields):
        key = os.urandom(8).hex()
        send = pb.SendMessage(
            conversation_id=conversation, client_message_id=key, text=text, **fields
        )
        return self.call(pb.SEND_MESSAGE, send, pb.SendAck).conversation_seq

    def recall(self, conversation, seq):
        recall = pb.RecallMessage(conversation_id=conversation, conversation_seq=seq)
        self.call(pb.RECALL_MESSAGE, recall)

    def mark_read(self, conversation, seq):
        """Returns the unread count that is left."""
        mark = pb.MarkRead(conversation_id=conversation, read_seq=seq)
        return self.call(pb.MARK_READ, mark, pb.SessionDelta).unread.count

    def create_group(self, *members, **fields):
        create = pb.CreateGroup(client_group_id=str(members), members=map(str, members), **fields)
        return self.call(pb.CREATE_GROUP, create, pb.GroupCreated).conversation_id

    def leave(self, group):
        self.call(pb.REMOVE_MEMBERS, pb.RemoveMembers(conversation_id=group, users=[self._user]))

    def sessions(self):
        pull = pb.PullSessionList(limit=1_000)
        return self.call(pb.PULL_SESSION_LIST, pull, pb.SessionListBatch).sessions

    def texts(self, conversation):
        pull = pb.PullHistory(conversation_id=conversation)
        return [each.text for each in self.call(pb.PULL_HISTORY, pull, pb.HistoryBatch).messages]

    def close(self):
        self._socket.close()


class Relay(socketserver.ThreadingTCPServer):
    """A network between a tab and its server. It breaks only WebSockets, so reloads still work."""

    request_queue_size = 64

    def __init__(self, server):
        super().__init__((_LOOPBACK, 0), None)
        self.web = f"http://{_LOOPBACK}:{self.server_address[1]}/"
        self.is_cut = False
        self._mutings = 0
        self._port = server.port
        self._is_closed = False
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def mute(self):
        """The sockets that are open now stay open, and never hear from the server again."""
        self._mutings += 1

    def finish_request(self, near, _):
        is_websocket, mutings = False, self._mutings
        with suppress(OSError), socket.create_connection((_LOOPBACK, self._port)) as far:
            while not (self._is_closed or (is_websocket and self.is_cut)):
                for source in select.select([near, far], [], [], 0.02)[0]:
                    data = source.recv(1 << 16)
                    is_websocket |= data.startswith(b"GET /ws ")
                    if not data or (is_websocket and self.is_cut):
                        return
                    if source is near:
                        far.sendall(data)
                    elif mutings == self._mutings:
                        near.sendall(data)

    def close(self):
        self._is_closed = True
        self.shutdown()
        self.server_close()
