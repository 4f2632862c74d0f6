/* Where a user's mailbox lives, and dispatch ids. Stored data depends on both.
 *
 * With h = BLAKE3(tenant || user), each 8 bytes big-endian: the lane is h[0] & 63, the virtual
 * bucket is h[8] << 8 | h[9], and the shard is the bucket's low bits. */
#include <stdlib.h>

#include "blake3.h"
#include "kernels.h"
#include "simd.h"

enum { LANE_COUNT = 64, BUCKET_SHIFT = 8, ROUTE_MESSAGE_BYTES = 16, ID_BYTES = 16 };

/* The terminating zero is part of the message. */
static const char DISPATCH_DOMAIN[] = "qim.group-dispatch.v1";

static size_t at_most(size_t value, size_t limit) { return value < limit ? value : limit; }

/* The two block words that spell `value` big-endian. */
static uint32_t first_word(uint64_t value) { return __builtin_bswap32((uint32_t)(value >> 32)); }
static uint32_t second_word(uint64_t value) { return __builtin_bswap32((uint32_t)value); }

static uint32_t route_of(uint32_t bytes_0_to_3, uint32_t bytes_8_to_11) {
    uint32_t bucket = __builtin_bswap32(bytes_8_to_11) >> 16;
    return bucket << BUCKET_SHIFT | (bytes_0_to_3 & (LANE_COUNT - 1));
}

uint32_t qim_route(uint64_t tenant, uint64_t user) {
    const uint32_t block[BLAKE3_BLOCK_WORDS] = {first_word(tenant), second_word(tenant),
                                                first_word(user), second_word(user)};
    uint32_t digest[BLAKE3_DIGEST_WORDS];
    qim_blake3_one(block, ROUTE_MESSAGE_BYTES, digest);
    return route_of(digest[0], digest[2]);
}

void qim_route_many(uint64_t tenant, const uint8_t *users, size_t count, uint32_t *routes) {
    if (count == 1) {
        routes[0] = qim_route(tenant, packed_get(users, 0));
        return;
    }
    blake3_batch batch = {.message_bytes = ROUTE_MESSAGE_BYTES};
    for (size_t i = 0; i < BLAKE3_BATCH; i++) {
        batch.blocks[0][i] = first_word(tenant);
        batch.blocks[1][i] = second_word(tenant);
    }
    for (size_t done = 0; done < count; done += BLAKE3_BATCH) {
        size_t size = at_most(count - done, BLAKE3_BATCH);
        for (size_t i = 0; i < size; i++) {
            uint64_t user = packed_get(users, done + i);
            batch.blocks[2][i] = first_word(user);
            batch.blocks[3][i] = second_word(user);
        }
        qim_blake3_batch(&batch, size);
        for (size_t i = 0; i < size; i++)
            routes[done + i] = route_of(batch.digests[0][i], batch.digests[2][i]);
    }
}

int qim_check_users(uint64_t tenant, const uint8_t *users, size_t count, uint32_t shards,
                    uint32_t shard) {
    uint64_t bits = 0;
    for (size_t i = 0; i < count; i++) bits |= packed_get(users, i);
    if (bits >> 63) return QIM_USERS_OUT_OF_RANGE;
    if (shards == 1) return shard == 0 || count == 0 ? QIM_USERS_OK : QIM_USERS_WRONG_SHARD;

    enum { STEP = 256 };
    uint32_t routes[STEP];
    for (size_t done = 0; done < count; done += STEP) {
        size_t size = at_most(count - done, STEP);
        qim_route_many(tenant, users + 8 * done, size, routes);
        for (size_t i = 0; i < size; i++)
            if ((routes[i] >> BUCKET_SHIFT & (shards - 1)) != shard) return QIM_USERS_WRONG_SHARD;
    }
    return QIM_USERS_OK;
}

/* A counting sort on the field of the route that starts at bit `shift` and has `keys` values. */
static int split(uint64_t tenant, const uint8_t *users, size_t count, unsigned shift, uint32_t keys,
                 uint8_t *out, size_t *parts) {
    size_t *next = malloc(keys * sizeof(size_t) + count * sizeof(uint32_t));
    if (next == NULL) return -1;
    uint32_t *routes = (uint32_t *)(next + keys);
    memset(next, 0, keys * sizeof(size_t));

    qim_route_many(tenant, users, count, routes);
    for (size_t i = 0; i < count; i++) next[routes[i] >> shift & (keys - 1)]++;

    int part_count = 0;
    size_t placed = 0;
    for (uint32_t key = 0; placed < count; key++) {
        size_t size = next[key];
        if (size == 0) continue;
        next[key] = placed;
        placed += size;
        *parts++ = key;
        *parts++ = 8 * placed;
        part_count++;
    }
    for (size_t i = 0; i < count; i++)
        packed_set(out, next[routes[i] >> shift & (keys - 1)]++, packed_get(users, i));
    free(next);
    return part_count;
}

int qim_split_by_shard(uint64_t tenant, const uint8_t *users, size_t count, uint32_t shards,
                       uint8_t *out, size_t *parts) {
    return split(tenant, users, count, BUCKET_SHIFT, shards, out, parts);
}

int qim_split_by_lane(uint64_t tenant, const uint8_t *users, size_t count, uint8_t *out,
                      size_t *parts) {
    return split(tenant, users, count, 0, LANE_COUNT, out, parts);
}

void qim_dispatch_ids(const uint8_t *event_ids, const uint32_t *shards, size_t count,
                      uint8_t *out) {
    enum { EVENT_AT = sizeof DISPATCH_DOMAIN, SHARD_AT = EVENT_AT + ID_BYTES, END = SHARD_AT + 4 };
    uint8_t message[4 * BLAKE3_BLOCK_WORDS] = {0};
    memcpy(message, DISPATCH_DOMAIN, sizeof DISPATCH_DOMAIN);
    blake3_batch batch = {.message_bytes = END};

    for (size_t done = 0; done < count; done += BLAKE3_BATCH) {
        size_t size = at_most(count - done, BLAKE3_BATCH);
        for (size_t i = 0; i < size; i++) {
            uint32_t big_endian_shard = __builtin_bswap32(shards[done + i]);
            memcpy(message + EVENT_AT, event_ids + ID_BYTES * (done + i), ID_BYTES);
            memcpy(message + SHARD_AT, &big_endian_shard, sizeof big_endian_shard);
            for (size_t w = 0; 4 * w < END; w++) batch.blocks[w][i] = load_u32(message + 4 * w);
        }
        qim_blake3_batch(&batch, size);
        for (size_t i = 0; i < size; i++)
            for (size_t w = 0; w < BLAKE3_DIGEST_WORDS; w++)
                memcpy(out + ID_BYTES * (done + i) + 4 * w, &batch.digests[w][i], 4);
    }
}
