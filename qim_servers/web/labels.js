// How people, conversations, bodies and times are shown.

import { isGone } from "./conversation.js";
import { element, icon } from "./dom.js";

const NAMED_MEMBERS = 4;
const HUE_STEP = 137n; // near the golden angle, which keeps neighbouring ids apart
const DAY_MS = 86_400_000;

export const nameOf = (user) => `User ${user}`;

/** "Users 2, 3 and 4" */
function namesOf(users, isPartial = false) {
  if (users.length === 1) return nameOf(users[0]);
  const named = users.slice(0, users.length > NAMED_MEMBERS ? NAMED_MEMBERS - 1 : -1);
  const rest = users.length - named.length;
  const last = rest === 1 ? users.at(-1) : `${isPartial ? "many" : rest} more`;
  return `Users ${named.join(", ")} and ${last}`;
}

export function titleOf({ isGroup, isMember, peer, members }, me) {
  if (!isGroup) return peer === me ? "Notes to self" : nameOf(peer);
  if (!members) return isMember ? "Group" : "Former group";
  const others = members.users.filter((user) => user !== me);
  if (others.length > 1) return namesOf(others, members.isPartial);
  return others.length ? `Group with ${nameOf(others[0])}` : "Group of one";
}

export function memberCount({ users, isPartial }) {
  const count = users.length.toLocaleString("en");
  return `${count}${isPartial ? "+" : ""} ${users.length === 1 ? "member" : "members"}`;
}

export function tinted(node, id) {
  node.style.setProperty("--hue", String((BigInt(id) * HUE_STEP + 130n) % 360n));
  return node;
}

export function avatarOf(user) {
  const label = user.length > 3 ? `…${user.slice(-2)}` : user;
  return tinted(element("span.avatar", { ariaHidden: "true" }, label), user);
}

export function conversationAvatar({ id, isGroup, peer }) {
  if (!isGroup) return avatarOf(peer);
  return tinted(element("span.avatar.group", { ariaHidden: "true" }, icon("group")), id.slice(2));
}

export function typingLabel({ typists }) {
  if (!typists.size) return "";
  return `${namesOf([...typists.keys()])} ${typists.size === 1 ? "is" : "are"} typing…`;
}

/** What stands in for a body that is not text, or null if it is text. */
export function placeholderOf(message) {
  if (message.state === "DELETED") return "Message deleted";
  if (isGone(message)) return "Message recalled";
  if (message.text !== undefined) return message.text ? null : "Empty message";
  if (!message.binary) return "Content not available";
  return `Binary message, ${message.binary.length.toLocaleString("en")} bytes`;
}

/** Never between the halves of a surrogate pair. */
export function clip(text, length) {
  return text.length > length ? `${text.slice(0, length).replace(/[\ud800-\udbff]$/, "")}…` : text;
}

const formatter = (options) => new Intl.DateTimeFormat(undefined, options).format;
const weekday = formatter({ weekday: "short" });
const shortDate = formatter({ day: "numeric", month: "short" });
const longDate = formatter({ dateStyle: "full" });
export const clockTime = formatter({ timeStyle: "short" });

export const dayOf = (ms) => new Date(ms).setHours(0, 0, 0, 0);

// Rounded, because a day that changes the clocks is an hour longer or shorter.
const daysAgo = (ms) => Math.round((dayOf(Date.now()) - dayOf(ms)) / DAY_MS);

export function dayLabel(ms) {
  return ["Today", "Yesterday"][daysAgo(ms)] ?? longDate(ms);
}

export function briefTime(ms) {
  const days = daysAgo(ms);
  return (days < 1 ? clockTime : days < 7 ? weekday : shortDate)(ms);
}
