// The conversation list.

import { $, drawRows, element } from "./dom.js";
import * as labels from "./labels.js";

const PREVIEW_CHARS = 120;
const NEAR_END_PX = 200;

export class ListView {
  #chat;
  #onOpen;

  constructor(chat, onOpen) {
    this.#chat = chat;
    this.#onOpen = onOpen;
    $("more-chats").onclick = () => this.#askForMore();
    $("list-scroller").onscroll = ({ target }) => {
      const left = target.scrollHeight - target.scrollTop - target.clientHeight;
      if (left < NEAR_END_PX) this.#askForMore();
    };
  }

  draw() {
    const { list, hasLoaded, nextPage } = this.#chat;
    drawRows($("list"), list.map((conversation) => this.#row(conversation)));
    $("more-chats").hidden = !nextPage;
    $("first-steps").hidden = !hasLoaded || list.length > 0;
  }

  #askForMore() {
    if (!this.#chat.nextPage || this.#chat.wantsNextPage) return;
    this.#chat.wantsNextPage = true;
    this.#chat.changed();
  }

  #row(conversation) {
    const { me, current, outbox } = this.#chat;
    const { count, exact, mentions } = conversation.unread;
    const unsent = outbox.of(conversation.id).at(-1);
    const last = conversation.lastMessage;
    const timeMs = unsent?.createdMs ?? last?.created_ms;
    const shown = {
      title: labels.titleOf(conversation, me),
      time: timeMs ? labels.briefTime(timeMs) : "",
      ...previewOf(conversation, unsent, last, me),
      badge: count ? `${count}${exact ? "" : "+"}` : "",
      isMentioned: mentions > 0,
      isCurrent: conversation === current,
    };
    const open = () => this.#onOpen(conversation.id);
    const build = () => buildRow(conversation, shown, open);
    return { key: conversation.id, looks: Object.values(shown), build };
  }
}

function previewOf(conversation, unsent, last, me) {
  const note = (text) => ({ prefix: "", preview: text, isNote: true });
  const quote = (prefix, text) =>
    ({ prefix, preview: labels.clip(text, PREVIEW_CHARS), isNote: false });
  if (conversation.typists.size) return note(labels.typingLabel(conversation));
  if (unsent) return quote(unsent.failure ? "Not sent: " : "Sending: ", unsent.text);
  if (!conversation.isMember) return note("You are no longer a member");
  if (!last) return note("No messages yet");
  if (labels.placeholderOf(last)) return note(labels.placeholderOf(last));
  if (last.sender === me) return quote("You: ", last.text);
  const isNamed = conversation.isGroup && last.sender;
  return quote(isNamed ? `${labels.nameOf(last.sender)}: ` : "", last.text);
}

function buildRow(conversation, shown, onclick) {
  const { title, time, prefix, preview, isNote, badge, isMentioned, isCurrent } = shown;
  const mark = (kind, ariaLabel, text) => element(`span.${kind}`, { role: "img", ariaLabel }, text);
  const button = element(
    "button.conversation",
    { onclick, ariaCurrent: isCurrent ? "true" : null },
    labels.conversationAvatar(conversation),
    element("span.line", {}, element("span.title", {}, title), element("span.time", {}, time)),
    element(
      "span.line",
      {},
      element(`span.preview${isNote ? ".note" : ""}`, {}, prefix, element("bdi", {}, preview)),
      isMentioned && mark("mention", "mentions you", "@"),
      badge && mark("badge", `${badge} unread`, badge),
    ),
  );
  button.classList.toggle("unread", Boolean(badge));
  return element("li", {}, button);
}
