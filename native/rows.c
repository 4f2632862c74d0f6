#include "rows.h"

void rows_write(row_writer *writer, const row *added) {
    if (!writer->raw.len) writer->stamp = writer->key_len = 0;
    size_t shared = common_prefix((slice){writer->key, writer->key_len}, added->key);
    slice rest = {added->key.at + shared, added->key.len - shared};
    uint64_t change = added->stamp - writer->stamp;
    write_varint(&writer->raw, shared);
    write_varint(&writer->raw, rest.len);
    write_varint(&writer->raw, added->deleted ? 0 : added->value.len + 1);
    write_varint(&writer->raw, change << 1 ^ (0 - (change >> 63)));
    write_bytes(&writer->raw, rest);
    write_bytes(&writer->raw, added->value);
    memcpy(writer->key + shared, rest.at, rest.len);
    writer->key_len = added->key.len;
    writer->stamp = added->stamp;
}

void rows_open(row_reader *rows, slice raw) {
    rows->in = reader_of(raw);
    rows->current = (row){0};
}

bool rows_next(row_reader *rows) {
    reader *in = &rows->in;
    row *current = &rows->current;
    if (!in->left) return false;
    uint64_t shared = read_varint(in), rest_len = read_varint(in), size = read_varint(in);
    uint64_t zigzag = read_varint(in);
    slice rest = read_bytes(in, rest_len), value = read_bytes(in, size ? size - 1 : 0);
    if (in->bad || !rest.len || shared > current->key.len || rest.len > KEY_MAX_BYTES - shared ||
        value.len > VALUE_MAX_BYTES ||
        (shared < current->key.len && rest.at[0] <= rows->key[shared])) {
        in->bad = true;
        return false;
    }
    memcpy(rows->key + shared, rest.at, rest.len);
    uint64_t stamp = current->stamp + (zigzag >> 1 ^ (0 - (zigzag & 1)));
    *current = (row){{rows->key, (size_t)shared + rest.len}, value, stamp, !size};
    return true;
}
