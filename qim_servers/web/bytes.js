// What the codecs need and browsers lack: joining, CRC-32 and LZ4.

/** The server's bytes are not the protocol. */
export class Malformed extends Error {}

export function concat(parts) {
  const whole = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let at = 0;
  for (const part of parts) {
    whole.set(part, at);
    at += part.length;
  }
  return whole;
}

/** As in zlib. It only ever covers 16 bytes, so a table would not pay. */
export function crc32(bytes) {
  let crc = ~0;
  for (const byte of bytes) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc >>> 0;
}

const LZ4_MIN_MATCH = 4;

/** Expands one block, which must come to exactly `size` bytes. */
export function expandLz4(block, size) {
  const out = new Uint8Array(size);
  let read = 0;
  let written = 0;

  function check(holds) {
    if (!holds) throw new Malformed("a compressed frame does not expand to the size that it gives");
  }

  function byte() {
    check(read < block.length);
    return block[read++];
  }

  function length(nibble) {
    let total = nibble;
    for (let more = nibble === 15; more; ) {
      const extra = byte();
      total += extra;
      more = extra === 255;
    }
    return total;
  }

  for (;;) {
    const token = byte();
    const literals = length(token >> 4);
    check(read + literals <= block.length && written + literals <= size);
    out.set(block.subarray(read, (read += literals)), written);
    written += literals;
    if (read === block.length) break;
    const distance = byte() + 256 * byte();
    const end = written + length(token & 15) + LZ4_MIN_MATCH;
    check(distance > 0 && distance <= written && end <= size);
    // A byte at a time, because a match may overlap what it writes.
    for (; written < end; written++) out[written] = out[written - distance];
  }
  check(written === size);
  return out;
}
