/* The rows of a block, in key order. Each is four varints, then the key's rest and the value:
 * bytes shared with the last key, bytes not shared, value length + 1 (0: a tombstone), and the
 * zigzag difference from the last stamp. */
#ifndef QIM_ROWS_H
#define QIM_ROWS_H

#include "row.h"

typedef struct {
    buffer raw;
    uint64_t stamp;
    size_t key_len;
    uint8_t key[KEY_MAX_BYTES]; /* outlives `raw` being emptied, for the index to name */
} row_writer;

typedef struct {
    reader in;
    row current;
    uint8_t key[KEY_MAX_BYTES];
} row_reader;

/* Emptying `raw` starts a new block. */
void rows_write(row_writer *writer, const row *added);
void rows_open(row_reader *rows, slice raw);
/* False at the end, and with `in.bad` set if the rows are malformed or out of order. */
bool rows_next(row_reader *rows);

#endif
