"""A marketplace's chat between buyers and sellers, for any number of workers on one store."""

import logging
import os
from contextlib import aclosing, asynccontextmanager
from typing import Annotated
from uuid import UUID

import jwt
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field

import qim_store
from qim_store import CursorExpired, CursorInvalid, QimError, direct

STORE_URL = os.environ.get("CHAT_STORE_URL", "lsm://./chat-data")
TOKEN_SECRET = os.environ["CHAT_TOKEN_SECRET"]
STATUSES = {
    "INVALID_ARGUMENT": 400,
    "CURSOR_INVALID": 400,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "CONFLICT": 409,
    "PAYLOAD_TOO_LARGE": 413,
}
log = logging.getLogger(__name__)


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with qim_store.open(STORE_URL, ids=UUID) as im:  # one handle for each worker
        yield {"im": im}


app = FastAPI(lifespan=lifespan)


async def messenger(request: Request) -> qim_store.Messenger:
    return request.state.im


async def current_user(token: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]):
    """Stands in for your authentication. The store trusts whichever user it is given."""
    try:
        required = {"require": ["sub", "exp"]}
        return UUID(jwt.decode(token.credentials, TOKEN_SECRET, ["HS256"], required)["sub"])
    except (jwt.InvalidTokenError, ValueError):
        raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"}) from None


Store = Annotated[qim_store.Messenger, Depends(messenger)]
User = Annotated[UUID, Depends(current_user)]


@app.exception_handler(QimError)
async def answer_error(request: Request, error: QimError):
    if error.code in STATUSES:
        return JSONResponse({"code": error.code, "detail": str(error)}, STATUSES[error.code])
    log.error("the chat store failed", exc_info=error)  # not for clients: it may name servers
    return JSONResponse({"code": error.code}, 503 if error.retryable else 500)


@app.exception_handler(RequestValidationError)
async def answer_bad_request(request: Request, error: RequestValidationError):
    # The default echoes the input, and fails on half an emoji, which JavaScript easily sends.
    problems = [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]
    return JSONResponse({"detail": problems}, 422)


class Draft(BaseModel):
    key: str  # chosen by the client, so that repeating a request after a 503 sends only once
    text: str = Field(min_length=1, max_length=4000)
    listing: UUID | None = None


@app.post("/chats/{peer}/messages")
async def send(im: Store, user: User, peer: UUID, draft: Draft):
    # Anyone may write to anyone: check here that the peer exists, and hasn't blocked the user.
    about = {"listing": str(draft.listing)} if draft.listing else None
    chat = direct(user, peer)
    ack = await im.send(user, chat, draft.text, client_message_id=draft.key, metadata=about)
    return ack.to_dict()


@app.get("/chats/{peer}/messages")
async def history(im: Store, user: User, peer: UUID, before: int | None = None):
    return (await im.history(user, direct(user, peer), before=before)).to_dict()


@app.post("/chats/{peer}/read", status_code=204)
async def mark_read(im: Store, user: User, peer: UUID, seq: Annotated[int, Body(embed=True)]):
    await im.mark_read(user, direct(user, peer), seq)


@app.get("/chats")
async def conversations(im: Store, user: User, page_token: str | None = None):
    return (await im.conversations(user, page_token=page_token)).to_dict()


@app.get("/badge")
async def badge(im: Store, user: User):
    return (await im.unread_total(user)).to_dict()


@app.get("/events", response_class=EventSourceResponse)
async def events(im: Store, user: User, last_event_id: Annotated[str | None, Header()] = None):
    """Each event's id is a cursor, so a client that reconnects resumes, on any worker."""
    try:
        async for event in updates(im, user, last_event_id):
            yield event
    except QimError:  # too late for a status: end the stream, and the client reconnects
        log.exception("a stream of events failed")


async def updates(im: qim_store.Messenger, user: UUID, cursor: str | None):
    while True:
        if not cursor:
            chats, cursor = await all_chats(im, user)
            yield ServerSentEvent(event="rebuild", id=cursor, data=chats)
        try:
            async with aclosing(im.listen(user, cursor)) as pages:
                async for page in pages:
                    news = [event.to_dict() for event in page.events]
                    yield ServerSentEvent(event="news", id=page.cursor, data=news)
        except (CursorExpired, CursorInvalid):
            cursor = None


async def all_chats(im: qim_store.Messenger, user: UUID):
    first = page = await im.conversations(user)
    items = list(page.items)
    while page.next is not None:
        page = await im.conversations(user, page_token=page.next)
        items += page.items
    # The first page's cursor also covers whatever happened during the paging.
    return [item.to_dict() for item in items], first.cursor
