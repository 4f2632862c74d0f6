from datetime import UTC, datetime

import pytest
from django.test import Client

from chat import store
from qim_store import direct


@pytest.fixture(autouse=True)
def im(qim_messenger, monkeypatch):
    """`qim_messenger` comes with qim-store: an empty store for each test."""
    monkeypatch.setattr(store, "handle", qim_messenger)
    return qim_messenger


@pytest.fixture
def ann(django_user_model, client):
    user = django_user_model.objects.create_user("ann")
    client.force_login(user)
    return user.pk


@pytest.fixture
def bob(django_user_model):
    return django_user_model.objects.create_user("bob").pk


def test_a_form_submitted_twice_sends_once_as_the_user(client, im, ann, bob):
    for _ in range(2):
        response = client.post(f"/with/{bob}/send/", {"text": "hi", "key": "k", "sender": bob})
        assert response.status_code == 302
    assert [(m.sender, m.text) for m in im.history(bob, direct(ann, bob)).messages] == [(ann, "hi")]


def test_the_badge_counts_until_the_chat_is_read(client, im, ann, bob):
    ack = im.send(bob, direct(ann, bob), "hi")
    im.settle()  # the list of conversations follows a moment after the send
    assert "1 unread" in client.get("/").text
    client.post(f"/with/{bob}/read/{ack.conversation_seq}/")
    im.settle()
    assert "0 unread" in client.get("/").text


def test_text_stays_text(client, im, ann, bob):
    im.send(bob, direct(ann, bob), "<b>hi</b>")
    im.settle()
    for url in "/", f"/with/{bob}/":
        assert "&lt;b&gt;hi" in client.get(url).text


def test_history_is_paged(client, im, ann, bob):
    for number in range(51):
        im.send(bob, direct(ann, bob), f"message {number}.")
    newest = client.get(f"/with/{bob}/")
    assert "message 0." not in newest.text
    assert "message 0." in client.get(f"/with/{bob}/?before={newest.context['page'].next}").text


def test_errors_have_their_statuses(client, im, ann, bob):
    send = f"/with/{bob}/send/"
    client.post(send, {"text": "one", "key": "k"})
    assert client.post(send, {"text": "two", "key": "k"}).status_code == 409
    assert client.post(send, {"text": "x" * 2**21, "key": "big"}).status_code == 413
    assert client.post("/with/999/send/", {"text": "hi", "key": "new"}).status_code == 404
    for url in "/?page=nonsense", f"/with/{bob}/?before=-1", f"/with/{bob}/?before=x":
        assert client.get(url).status_code == 400
    im.close()
    assert client.get("/").status_code == 500


def test_strangers_must_log_in(bob):
    response = Client().post(f"/with/{bob}/send/", {"text": "hi", "key": "k"}, follow=True)
    assert "Log in" in response.text


@pytest.mark.parametrize("qim_options", [{"clock": lambda: 2_000_000_000}])
def test_a_test_may_set_the_clock(client, im, ann, bob):
    client.post(f"/with/{bob}/send/", {"text": "hi", "key": "k"})
    (message,) = im.history(bob, direct(ann, bob)).messages
    assert message.created_at == datetime.fromtimestamp(2_000_000_000, UTC)


def test_the_first_request_opens_the_store_for_the_rest(client, ann, settings, tmp_path):
    settings.CHAT_STORE_URL, store.handle = f"lsm://{tmp_path}", None
    assert [client.get("/").status_code for _ in range(2)] == [200, 200]
    store.handle.close()
