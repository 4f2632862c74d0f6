/* The part of MessagePack that crosses to and from Python: arrays, unsigned integers, binary
 * strings, booleans and nil. Anything else makes a reader bad. */
#ifndef QIM_MSGPACK_H
#define QIM_MSGPACK_H

#include "bytes.h"

enum { MSGPACK_NIL = 0xC0, MSGPACK_FALSE = 0xC2, MSGPACK_TRUE = 0xC3 };

size_t unpack_array(reader *in);
/* An array of exactly `len` items. */
void unpack_tuple(reader *in, size_t len);
uint64_t unpack_uint(reader *in);
slice unpack_binary(reader *in);
/* Takes a nil, if that is what comes next. */
bool unpack_nil(reader *in);

/* Starts an array whose length is not known yet, and returns what `finish_array` needs. */
size_t start_array(buffer *out);
void finish_array(buffer *out, size_t start, size_t len);

static inline void pack_byte(buffer *out, uint8_t byte) {
    if (buffer_reserve(out, 1)) out->data[out->len++] = byte;
}

/* For at most 15 items. */
static inline void pack_tuple(buffer *out, unsigned len) { pack_byte(out, (uint8_t)(0x90 | len)); }

static inline void pack_tagged(buffer *out, uint8_t tag, uint64_t value, unsigned width) {
    if (!buffer_reserve(out, 9)) return;
    out->data[out->len] = tag;
    store_be64(out->data + out->len + 1, value << (64 - 8 * width));
    out->len += 1 + width;
}

static inline void pack_uint(buffer *out, uint64_t value) {
    if (value < 0x80) pack_byte(out, (uint8_t)value);
    else pack_tagged(out, 0xCF, value, 8);
}

static inline void pack_binary(buffer *out, slice data) {
    if (data.len <= 0xFF) pack_tagged(out, 0xC4, data.len, 1);
    else pack_tagged(out, 0xC6, data.len, 4);
    write_bytes(out, data);
}

#endif
