// Protobuf payloads as plain objects, with the schema's own field names.
//
// An enum is its name, or its number if the schema lacks it. A field that can be absent (a message,
// `optional`, or one of a `oneof`) is then undefined; any other has its default.

import { concat, Malformed } from "./bytes.js";
import { parseSchema } from "./schema.js";

const VARINT = 0;
const FIXED64 = 1;
const SIZED = 2;
const FIXED32 = 5;
const VARINT_MAX_BYTES = 10;

const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true }); // or it would drop a leading one
const same = (value) => value;

// Each type converts to and from a number if it is a VARINT, and bytes if it is SIZED.
const INTEGER = { wire: VARINT, empty: 0, pack: same, unpack: same };
const SCALARS = {
  uint32: INTEGER,
  uint64: INTEGER, // the protocol keeps these below 2^53
  bool: { wire: VARINT, empty: false, pack: Number, unpack: Boolean },
  bytes: { wire: SIZED, empty: new Uint8Array(), pack: same, unpack: (bytes) => bytes.slice() },
  string: {
    wire: SIZED,
    empty: "",
    pack: (text) => encoder.encode(text),
    unpack: (bytes) => decoder.decode(bytes),
  },
};

export class Protobuf {
  #messages;
  #types = new Map(Object.entries(SCALARS));

  constructor(source) {
    const { messages, enums } = parseSchema(source);
    this.#messages = messages;
    for (const [type, numbers] of enums) {
      const names = new Map([...numbers].map(([name, number]) => [number, name]));
      this.#types.set(type, {
        wire: VARINT,
        empty: names.get(0),
        pack: (name) => numbers.get(name),
        unpack: (number) => names.get(number) ?? number,
      });
    }
    for (const type of messages.keys()) {
      this.#types.set(type, {
        wire: SIZED,
        pack: (value) => this.encode(type, value),
        unpack: (bytes) => this.decode(type, bytes),
      });
    }
  }

  enumNumber(type, name) {
    return this.#types.get(type).pack(name);
  }

  enumName(type, number) {
    return this.#types.get(type).unpack(number);
  }

  encode(messageType, value) {
    const parts = [];
    for (const { name, type, number, repeated } of this.#messages.get(messageType)) {
      if (value[name] === undefined) continue;
      const { wire, pack } = this.#types.get(type);
      for (const item of repeated ? value[name] : [value[name]]) {
        const packed = pack(item);
        parts.push(varint(number * 8 + wire));
        if (wire === VARINT) parts.push(varint(packed));
        else parts.push(varint(packed.length), packed);
      }
    }
    return concat(parts);
  }

  decode(messageType, bytes) {
    const fields = this.#messages.get(messageType);
    const value = {};
    for (const { name, type, optional, repeated } of fields) {
      value[name] = repeated ? [] : optional ? undefined : this.#types.get(type).empty;
    }
    for (const reader = new Reader(bytes); !reader.done; ) {
      const tag = reader.varint();
      const raw = reader.value(tag % 8);
      const field = fields.find(({ number }) => number === Math.floor(tag / 8));
      if (!field) continue;
      const { wire, unpack } = this.#types.get(field.type);
      if (wire === tag % 8) {
        if (field.repeated) value[field.name].push(unpack(raw));
        else value[field.name] = unpack(raw);
      } else if (field.repeated && tag % 8 === SIZED) {
        for (const run = new Reader(raw); !run.done; ) value[field.name].push(unpack(run.varint()));
      }
    }
    return value;
  }
}

// By arithmetic here and in the reader, because bit operators stop at 32 bits.
function varint(number) {
  const bytes = [];
  for (; number >= 128; number = Math.floor(number / 128)) bytes.push(128 + (number % 128));
  return [...bytes, number];
}

class Reader {
  #bytes;
  #at = 0;

  constructor(bytes) {
    this.#bytes = bytes;
  }

  get done() {
    return this.#at >= this.#bytes.length;
  }

  value(wire) {
    if (wire === VARINT) return this.varint();
    if (wire === SIZED) return this.#take(this.varint());
    if (wire === FIXED64) return this.#take(8);
    if (wire === FIXED32) return this.#take(4);
    throw new Malformed(`a field has wire type ${wire}`);
  }

  varint() {
    let number = 0;
    for (let place = 0; place < VARINT_MAX_BYTES && !this.done; place++) {
      const byte = this.#bytes[this.#at++];
      number += (byte % 128) * 128 ** place;
      if (byte < 128) return number;
    }
    throw new Malformed("a number does not end");
  }

  #take(size) {
    if (this.#at + size > this.#bytes.length) throw new Malformed("a field is cut short");
    return this.#bytes.subarray(this.#at, (this.#at += size));
  }
}
