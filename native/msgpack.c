#include "msgpack.h"

static uint64_t big_endian(reader *in, size_t width) {
    slice bytes = read_bytes(in, width);
    uint64_t value = 0;
    for (size_t i = 0; i < bytes.len; i++) value = value << 8 | bytes.at[i];
    return value;
}

size_t unpack_array(reader *in) {
    uint64_t tag = big_endian(in, 1), len = 0;
    if (tag >= 0x90 && tag <= 0x9F) len = tag - 0x90;
    else if (tag == 0xDC || tag == 0xDD) len = big_endian(in, tag == 0xDC ? 2 : 4);
    else in->bad = true;
    /* Every item takes a byte, which keeps a false length from sizing an allocation. */
    if (len > in->left) in->bad = true;
    return in->bad ? 0 : (size_t)len;
}

void unpack_tuple(reader *in, size_t len) {
    if (unpack_array(in) != len) in->bad = true;
}

uint64_t unpack_uint(reader *in) {
    uint64_t tag = big_endian(in, 1);
    if (tag < 0x80) return tag;
    if (tag >= 0xCC && tag <= 0xCF) return big_endian(in, (size_t)1 << (tag - 0xCC));
    in->bad = true;
    return 0;
}

slice unpack_binary(reader *in) {
    uint64_t tag = big_endian(in, 1);
    if (tag < 0xC4 || tag > 0xC6) {
        in->bad = true;
        return (slice){NULL, 0};
    }
    return read_bytes(in, big_endian(in, (size_t)1 << (tag - 0xC4)));
}

bool unpack_nil(reader *in) {
    if (!in->left || *in->at != MSGPACK_NIL) return false;
    read_bytes(in, 1);
    return true;
}

size_t start_array(buffer *out) {
    pack_tagged(out, 0xDD, 0, 4);
    return out->len;
}

void finish_array(buffer *out, size_t start, size_t len) {
    if (out->failed) return;
    for (size_t i = 1; i <= 4; i++, len >>= 8) out->data[start - i] = (uint8_t)len;
}
