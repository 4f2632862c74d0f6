"""The store trusts whichever user it is given, so that is always `request.user`."""

from uuid import uuid4

from django.contrib.auth import get_user_model
from django.contrib.auth.decorators import login_required
from django.core.exceptions import BadRequest
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from chat.store import messenger
from qim_store import direct

User = get_user_model()


@login_required
def inbox(request):
    im, me = messenger(), request.user.pk
    page = im.conversations(me, page_token=request.GET.get("page"))
    peers = User.objects.in_bulk([item.peer for item in page.items])
    rows = [(peers[item.peer], item) for item in page.items if item.peer in peers]
    context = {"rows": rows, "next": page.next, "badge": im.unread_total(me)}
    return render(request, "chat/inbox.html", context)


@login_required
def thread(request, peer_id):
    me, peer = request.user.pk, get_object_or_404(User, pk=peer_id)
    try:
        before = int(request.GET["before"]) if "before" in request.GET else None
    except ValueError:
        raise BadRequest("before must be a number") from None
    page = messenger().history(me, direct(me, peer.pk), before=before)
    return render(request, "chat/thread.html", {"peer": peer, "page": page, "key": uuid4()})


@login_required
@require_POST
def send(request, peer_id):
    me, peer = request.user.pk, get_object_or_404(User, pk=peer_id)
    text, key = request.POST.get("text"), request.POST.get("key")
    if not text or not key:
        raise BadRequest("text and key are required")
    # The key came with the form, so submitting that twice sends once.
    messenger().send(me, direct(me, peer.pk), text, client_message_id=key)
    return redirect("thread", peer.pk)


@login_required
@require_POST
def mark_read(request, peer_id, seq):
    messenger().mark_read(request.user.pk, direct(request.user.pk, peer_id), seq)
    return redirect("inbox")
