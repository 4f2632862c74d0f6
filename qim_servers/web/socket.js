// One WebSocket, which sends requests and matches the replies to them.

import { Malformed } from "./bytes.js";
import { encodeFrame, FrameDecoder, MAX_FRAME_BYTES } from "./frames.js";

/** Has the fields of the protocol's `Error`. The page adds the codes DISCONNECTED and KICKED. */
export class QimError extends Error {
  constructor({ message, ...fields }) {
    super(message);
    Object.assign(this, fields);
  }
}

export function disconnected() {
  return new QimError({ code: "DISCONNECTED", message: "there is no connection", retryable: true });
}

/** AUTH_OK carries an AuthOk. */
function payloadType(opcode) {
  return opcode.toLowerCase().replace(/(?:^|_)(.)/g, (_, letter) => letter.toUpperCase());
}

export class Socket {
  #protobuf;
  #listener;
  #websocket;
  #decoder = new FrameDecoder();
  #waiting = new Map();
  #lastId = 0;
  #ended = false;

  /** `listener` has `opened()`, `notice(opcode, payload)` and `ended(cause)`, which comes once. */
  constructor(protobuf, listener) {
    this.#protobuf = protobuf;
    this.#listener = listener;
    const url = new URL("ws", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    this.#websocket = Object.assign(new WebSocket(url), {
      binaryType: "arraybuffer",
      onopen: () => listener.opened(),
      onmessage: ({ data }) => this.#receive(new Uint8Array(data)),
      onclose: () => this.end(),
    });
  }

  /** Sends at once, so requests go out in the order of the calls. */
  async request(opcode, fields = {}) {
    if (this.#ended || this.#websocket.readyState !== WebSocket.OPEN) throw disconnected();
    const payload = this.#protobuf.encode(payloadType(opcode), fields);
    if (payload.length > MAX_FRAME_BYTES) {
      // The server would end the connection, and a retry would end the next one.
      throw new QimError({ code: "PAYLOAD_TOO_LARGE", message: "it is too large to send" });
    }
    const id = ++this.#lastId;
    for (const chunk of encodeFrame(this.#protobuf.enumNumber("Opcode", opcode), id, payload)) {
      this.#websocket.send(chunk);
    }
    return new Promise((resolve, reject) => this.#waiting.set(id, { resolve, reject }));
  }

  /** Doesn't wait for the closing handshake, which a dead peer would never finish. */
  end(cause = disconnected()) {
    if (this.#ended) return;
    this.#ended = true;
    this.#websocket.close();
    for (const { reject } of this.#waiting.values()) reject(disconnected());
    this.#waiting.clear();
    this.#listener.ended(cause);
  }

  #receive(bytes) {
    try {
      for (const frame of this.#decoder.feed(bytes)) if (!this.#ended) this.#dispatch(frame);
    } catch (error) {
      this.end();
      if (!(error instanceof Malformed)) throw error;
      console.error(`The server broke the protocol: ${error.message}`);
    }
  }

  #dispatch({ opcode: number, requestId, payload }) {
    const opcode = this.#protobuf.enumName("Opcode", number);
    if (opcode === number) return;
    const fields = this.#protobuf.decode(payloadType(opcode), payload);
    const reply = this.#waiting.get(requestId);
    this.#waiting.delete(requestId);
    if (requestId && opcode === "ERROR") reply?.reject(new QimError(fields));
    else if (requestId) reply?.resolve(fields);
    else if (opcode === "ERROR") this.end(new QimError(fields));
    else if (opcode === "KICKED") this.end(new QimError({ code: "KICKED", ...fields }));
    else this.#listener.notice(opcode, fields);
  }
}
