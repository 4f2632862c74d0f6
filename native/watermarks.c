/* The packed watermarks of a shard: one record if all 64 lanes are equal, else one for each.
 *
 *     presence (1) | W (6) | floor (6) | recomputed (6)        big-endian; all zeros if absent */
#include <stdbool.h>

#include "kernels.h"
#include "simd.h"

enum { LANE_COUNT = 64, FIELD_BYTES = 6, OFFSET_AT = 1, FLOOR_AT = 7, RECOMPUTED_AT = 13 };

#define ABSENT UINT64_MAX
#define OFFSET_MAX ((UINT64_C(1) << 48) - 1)

static void store_field(uint8_t *at, uint64_t value) {
    uint64_t big_endian = __builtin_bswap64(value << 16);
    memcpy(at, &big_endian, FIELD_BYTES);
}

static uint64_t load_field(const uint8_t *at) {
    return (uint64_t)at[0] << 40 | (uint64_t)at[1] << 32 | __builtin_bswap32(load_u32(at + 2));
}

static bool all_equal(const uint8_t *values) {
    return memcmp(values, values + 8, 8 * (LANE_COUNT - 1)) == 0;
}

size_t qim_watermarks_pack(const uint8_t *offsets, const uint8_t *floors, uint8_t *blob) {
    size_t records = all_equal(offsets) && all_equal(floors) ? 1 : LANE_COUNT;
    for (size_t lane = 0; lane < records; lane++) {
        uint8_t *record = blob + lane * QIM_WATERMARK_LANE_BYTES;
        uint64_t log_offset = packed_get(offsets, lane), log_floor = packed_get(floors, lane);
        if (log_offset == ABSENT && log_floor == ABSENT) {
            memset(record, 0, QIM_WATERMARK_LANE_BYTES);
            continue;
        }
        if (log_offset > OFFSET_MAX || log_floor > log_offset) return 0;
        record[0] = 1;
        store_field(record + OFFSET_AT, log_offset);
        store_field(record + FLOOR_AT, log_floor);
        store_field(record + RECOMPUTED_AT, log_offset);
    }
    return records * QIM_WATERMARK_LANE_BYTES;
}

static int read_record(const uint8_t *record, uint64_t *log_offset, uint64_t *log_floor) {
    uint64_t recomputed = load_field(record + RECOMPUTED_AT);
    *log_offset = load_field(record + OFFSET_AT);
    *log_floor = load_field(record + FLOOR_AT);
    if (record[0] > 1) return QIM_WATERMARK_BAD_PRESENCE;
    if (record[0] == 0) {
        if (*log_offset | *log_floor | recomputed) return QIM_WATERMARK_ABSENT_NOT_ZERO;
        *log_offset = *log_floor = ABSENT;
        return QIM_WATERMARK_OK;
    }
    if (*log_floor > *log_offset) return QIM_WATERMARK_FLOOR_AHEAD;
    return recomputed == *log_offset ? QIM_WATERMARK_OK : QIM_WATERMARK_RECOMPUTED_DIFFERS;
}

int qim_watermarks_unpack(const uint8_t *blob, size_t len, uint8_t *offsets, uint8_t *floors) {
    if (len != QIM_WATERMARK_LANE_BYTES && len != QIM_WATERMARK_MAX_BYTES)
        return QIM_WATERMARK_BAD_LENGTH;
    uint64_t log_offset = ABSENT, log_floor = ABSENT;
    for (size_t lane = 0; lane < LANE_COUNT; lane++) {
        if (lane == 0 || len == QIM_WATERMARK_MAX_BYTES) {
            const uint8_t *record = blob + lane * QIM_WATERMARK_LANE_BYTES;
            int status = read_record(record, &log_offset, &log_floor);
            if (status != QIM_WATERMARK_OK) return status;
        }
        packed_set(offsets, lane, log_offset);
        if (floors != NULL) packed_set(floors, lane, log_floor);
    }
    return QIM_WATERMARK_OK;
}
