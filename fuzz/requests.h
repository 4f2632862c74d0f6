/* Builds the requests of the engine's fuzzers. */
#ifndef FUZZ_REQUESTS_H
#define FUZZ_REQUESTS_H

#include "msgpack.h"
#include "row.h"
#include "store.h"

enum { SAMPLE_MAX_KEYS = 12 };

/* Keys to ask for, spread over all that were offered. */
typedef struct {
    size_t count, offered;
    size_t lens[SAMPLE_MAX_KEYS];
    uint8_t keys[SAMPLE_MAX_KEYS][KEY_MAX_BYTES];
} sample;

static inline void sample_offer(sample *keys, slice key) {
    size_t at = keys->count < SAMPLE_MAX_KEYS ? keys->count++ : hash_bytes(key) % keys->offered;
    keys->offered++;
    if (at < SAMPLE_MAX_KEYS) memcpy(keys->keys[at], key.at, keys->lens[at] = key.len);
}

static inline slice sample_key(const sample *keys, size_t index) {
    return (slice){keys->keys[index], keys->lens[index]};
}

/* Each key, and each without its last byte, which is likely absent. */
static inline slice get_request(buffer *out, const sample *keys) {
    out->len = 0;
    finish_array(out, start_array(out), 2 * keys->count);
    for (size_t i = 0; i < keys->count; i++) {
        pack_binary(out, sample_key(keys, i));
        pack_binary(out, (slice){keys->keys[i], keys->lens[i] - 1});
    }
    return buffer_slice(out);
}

/* Everything, then ranges between pairs of the keys, some of them the wrong way round. */
static inline slice scan_request(buffer *out, const sample *keys) {
    uint8_t end[KEY_MAX_BYTES + 1];
    memset(end, 0xFF, sizeof end);
    size_t pairs = keys->count / 3;
    out->len = 0;
    finish_array(out, start_array(out), 1 + pairs);
    pack_tuple(out, 2);
    pack_binary(out, (slice){end, 0});
    pack_binary(out, (slice){end, sizeof end});
    for (size_t i = 0; i < pairs; i++) {
        pack_tuple(out, 2);
        pack_binary(out, (slice){keys->keys[i], keys->lens[i] - i % 2});
        pack_binary(out, sample_key(keys, keys->count - 1 - i));
    }
    return buffer_slice(out);
}

/* Aims the query at the mailbox that has this key. */
static inline void address(query *asked, slice key) {
    asked->shard = key_partition(key);
    asked->tenant = key_hint(key, 2);
    asked->user = key_hint(key, 10);
}

#endif
