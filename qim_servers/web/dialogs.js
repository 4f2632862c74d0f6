// The dialogs: a new chat or group, a group's members, and the steps that can't be undone.

import { $, drawRows, element, setText } from "./dom.js";
import { avatarOf, memberCount, nameOf } from "./labels.js";
import { randomName } from "./storage.js";
import { directId, parseUser, parseUsers } from "./users.js";

const ONE_USER = { label: "User number", example: "2", parse: parseUser, hint: "a number" };
const USERS = { label: "User numbers", example: "2, 3, 4", parse: parseUsers, hint: "numbers" };

/** Stays open, with the reason, until `action` succeeds. Then `done` gets its result. */
function ask({ title, detail, field, verb, action, done }) {
  setText("ask-title", title);
  setText("ask-detail", detail);
  setText("ask-label", field?.label ?? "");
  setText("ask-error", "");
  setText("ask-confirm", verb);
  Object.assign($("answer"), { hidden: !field, value: "", placeholder: field?.example ?? "" });
  $("ask-cancel").onclick = () => $("ask").close();
  let isBusy = false;

  async function submit(event) {
    event.preventDefault();
    if (isBusy) return;
    const answer = field?.parse($("answer").value.trim());
    if (answer === null) {
      setText("ask-error", `Give ${field.hint} below 2⁶³, such as ${field.example}.`);
      return;
    }
    isBusy = true;
    const isStillAsked = () => $("ask").open && $("ask-form").onsubmit === submit;
    try {
      const result = await action(answer);
      if (!isStillAsked()) return;
      $("ask").close();
      done?.(result);
    } catch (error) {
      if (isStillAsked()) setText("ask-error", `That didn't work: ${error.message}`);
    } finally {
      isBusy = false;
    }
  }

  $("ask-form").onsubmit = submit;
  $("ask").showModal();
}

export function askForChat(chat, open) {
  ask({
    title: "New chat",
    detail: "They don't have to be online, or ever to have signed in.",
    field: ONE_USER,
    verb: "Start chat",
    action: (user) => directId(chat.me, user),
    done: open,
  });
}

export function askForGroup(chat, open) {
  const attempt = randomName(); // so that a retry after a lost reply makes no second group
  ask({
    title: "New group",
    detail: "You are a member too. Anyone in it can add more people.",
    field: USERS,
    verb: "Create group",
    action: (members) =>
      chat.connection.request("CREATE_GROUP", { client_group_id: attempt, members }),
    done: (created) => open(created.conversation_id),
  });
}

export function askToRecall(chat, message) {
  ask({
    title: "Recall this message?",
    detail: "Its text is removed for everyone. A note that it was recalled stays.",
    verb: "Recall",
    action: () => chat.recall(message),
  });
}

export function askToSignOut(action) {
  const detail = "Messages that have not been sent will be lost.";
  ask({ title: "Sign out?", detail, verb: "Sign out", action });
}

export class MembersView {
  #chat;

  constructor(chat) {
    this.#chat = chat;
    const change = (opcode, users) =>
      chat.connection.request(opcode, { conversation_id: chat.current.id, users });
    $("show-members").onclick = () => {
      $("members").showModal();
      this.draw();
    };
    $("close-members").onclick = () => $("members").close();
    $("add-members").onclick = () =>
      ask({
        title: "Add people",
        detail: "They get the messages that are sent from now on.",
        field: USERS,
        verb: "Add",
        action: (users) => change("ADD_MEMBERS", users),
      });
    $("leave").onclick = () =>
      ask({
        title: "Leave this group?",
        detail: "You get no more of its messages, unless a member adds you again.",
        verb: "Leave",
        action: () => change("REMOVE_MEMBERS", [chat.me]),
      });
  }

  draw() {
    if (!$("members").open) return;
    const { current, me } = this.#chat;
    if (!current?.members || !current.isMember) {
      $("members").close();
      return;
    }
    const build = (user) =>
      element("li", {}, avatarOf(user), nameOf(user), user === me && element("small", {}, "you"));
    const rows = current.members.users.map((user) => ({ key: user, build: () => build(user) }));
    setText("members-title", memberCount(current.members));
    drawRows($("member-list"), rows);
  }
}
