"""Remakes docs/web-chat.png: python -m tests.stack.screenshot"""

import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from playwright.sync_api import expect

from qim_servers._wire import qim_pb2 as pb
from tests.stack.browser import Peer, Tab, chromium
from tests.stack.processes import Serve

PICTURE = Path(__file__).parents[2] / "docs" / "web-chat.png"


def set_scene(users):
    """As user 1 will see it, from the bottom of the list up. Returns the group to open."""

    def say(conversation, *lines, read=True):
        for sender, text in lines:
            seq = users[sender].send(conversation, text, mentions=["1"] * ("@1" in text))
        if read:
            users[1].mark_read(conversation, seq)
        return seq

    say("d_1_1", (1, "Rotate the staging secret on Monday"))
    say("d_1_3", (3, "I moved the review to Thursday"), (1, "Works for me"))
    say("d_1_9", (9, "Is the backup safe to take under load?"), (1, "Yes, writes carry on"))
    users[7].recall("d_1_7", say("d_1_7", (7, "Wrong window, sorry")))
    say("d_1_4", (4, "Thanks, that fixed the flaky test"))
    builds = users[8].create_group(1, 5, 6, 7, 9, 10, 11)
    say(builds, *[(8, f"Build {number} passed") for number in range(1_180, 1_390)], read=False)
    say("d_1_2", (2, "Got a minute?"), (2, "The flame graph looks odd"), read=False)
    on_call = users[5].create_group(1, 6)
    say(
        on_call,
        (5, "Disk is at 71%"),
        (6, "Not urgent"),
        (6, "@1 can you take a look?"),
        read=False,
    )
    team = users[1].create_group(2, 3, 4)
    say(
        team,
        (4, "Morning! The nightly build is green."),
        (1, "How did last night's soak test go?"),
        (2, "I killed the server halfway through, on purpose."),
        (2, "Every client reconnected and picked up from its cursor."),
        (3, "Any duplicates from the retries?"),
        (1, "None. A retry has the same id, so it only gets the ack again."),
        (4, "My laptop slept through it, and woke up with the right badges."),
    )
    seq = say(team, (1, "Good. Shall we ship on Friday?"))
    edit = pb.EditMessage(
        conversation_id=team, conversation_seq=seq, text="Good. Shall we ship today?"
    )
    users[1].call(pb.EDIT_MESSAGE, edit)
    say(team, (3, "After lunch. I'll write the release notes."))
    return team


def main():
    with ExitStack() as stack:
        store = f"lsm://{stack.enter_context(tempfile.TemporaryDirectory())}/chat"
        server = stack.enter_context(Serve(store, "--per-user-msg-rate-burst", 999, secret=None))
        users = {n: stack.enter_context(closing(Peer(server, n))) for n in range(1, 10)}
        team = set_scene(users)
        browser = stack.enter_context(chromium())
        context = browser.new_context(viewport={"width": 1200, "height": 750}, locale="en-GB")
        tab = Tab(context, f"{server.web}#user=1")
        tab.row(team).click()
        expect(tab.bodies).to_have_count(9)
        expect(tab.page.locator(".title", has_text="Users")).to_have_count(3)
        tab.draft.fill("Tagging it now")
        users[2].call(pb.TYPING, pb.Typing(conversation_id=team))
        expect(tab.page.locator("#typing")).not_to_be_empty()
        tab.page.screenshot(path=PICTURE, animations="disabled")
    print(f"{PICTURE}: {PICTURE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
