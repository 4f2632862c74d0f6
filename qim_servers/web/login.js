// Who this tab is: a token, and a device name of its own.

import { load, randomName, save } from "./storage.js";
import { parseUser } from "./users.js";

const DEVELOPMENT_TOKEN_S = 30 * 24 * 3_600;

/** `{token, user, account, device}`, or null. */
export function savedLogin() {
  return load("login");
}

/** Returns null if it is not a JWT that names a user. Only the server can say if it is good. */
export function logIn(token) {
  const claims = claimsOf(token);
  const user = typeof claims?.sub === "string" && parseUser(claims.sub);
  if (!user) return null;
  const account = `${claims.tenant ?? 0}.${user}`;
  const login = { token, user, account, device: claims.device ?? `web-${randomName(6)}` };
  save("login", login);
  return login;
}

/** Keeps unsent messages, for when the same user returns with a new token. */
export function dropLogin() {
  save("login", null);
}

/** Unsigned, so only a server in development mode takes it. */
export function developmentToken(user) {
  const claims = { sub: user, exp: Math.round(Date.now() / 1000) + DEVELOPMENT_TOKEN_S };
  return `${encodePart({ alg: "none", typ: "JWT" })}.${encodePart(claims)}.`;
}

function encodePart(value) {
  return btoa(JSON.stringify(value)).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
}

function claimsOf(token) {
  try {
    const binary = atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"));
    return JSON.parse(new TextDecoder().decode(Uint8Array.from(binary, (c) => c.charCodeAt(0))));
  } catch {
    return null;
  }
}
