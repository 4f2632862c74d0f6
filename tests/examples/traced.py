"""The web examples, for gunicorn. Each worker notes the requests that it begins, in `./begun`.

A broken connection carries no answer, so only that file can say whose it was.
"""

import os


def note(attempt):
    with open("begun", "ab", buffering=0) as file:
        file.write(f"{attempt} {os.getpid()}\n".encode())


def fastapi():
    from app import app

    async def traced(scope, receive, send):
        if scope["type"] == "http":
            note(dict(scope["headers"])[b"attempt"].decode())
        await app(scope, receive, send)

    return traced


def django(open_at_once=False):
    from mysite.wsgi import application

    if open_at_once:
        from chat.store import messenger

        messenger()

    def traced(environ, start_response):
        note(environ["HTTP_ATTEMPT"])
        return application(environ, start_response)

    return traced
