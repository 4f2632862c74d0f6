// Loads the schema, signs in and starts the chat.

import { App } from "./app.js";
import { developmentToken, logIn, savedLogin } from "./login.js";
import { Protobuf } from "./protobuf.js";
import { showStopped, signIn } from "./screens.js";
import { directId, parseUser } from "./users.js";

async function fetchText(name) {
  const response = await fetch(name);
  if (!response.ok) throw new Error(`the server answered ${response.status} for ${name}`);
  return response.text();
}

/** In development mode, `#user=2&with=1` signs in as user 2 and opens the chat with user 1. */
function takeLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
  return { user: parseUser(link.get("user")), peer: parseUser(link.get("with")) };
}

async function main() {
  const [schema, config] = await Promise.all(["qim.proto", "config.json"].map(fetchText));
  const { development } = JSON.parse(config);
  const { user, peer } = development ? takeLink() : {};
  if (user) logIn(developmentToken(user));
  const login = savedLogin() ?? (await signIn(development));
  const app = new App(new Protobuf(schema), login, development);
  app.start();
  if (peer) app.open(directId(login.user, peer));
}

main().catch((error) => {
  showStopped(error);
  reportError(error);
});
