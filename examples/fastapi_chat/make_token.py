"""Stands in for your login service: prints an hour's token for the user whose UUID is given."""

import os
import sys
import time

import jwt

claims = {"sub": sys.argv[1], "exp": int(time.time()) + 3600}
print(jwt.encode(claims, os.environ["CHAT_TOKEN_SECRET"], "HS256"))
