/* CRC32C (Castagnoli). Below, a "state" is a CRC without its initial and final inversion. */
#include "kernels.h"
#include "simd.h"

#ifdef __x86_64__
#include <nmmintrin.h>
#endif

#define REFLECTED_POLYNOMIAL 0x82F63B78u

/* slices[n][b] is the state after the byte b and then n zero bytes. */
static uint32_t slices[8][256];

static uint32_t update_byte(uint32_t state, uint8_t byte) {
    return state >> 8 ^ slices[0][(state ^ byte) & 0xFF];
}

static uint32_t update_portable(uint32_t state, const uint8_t *data, size_t len) {
    for (; len >= 8; data += 8, len -= 8) {
        uint32_t low = load_u32(data) ^ state;
        state = slices[3][data[4]] ^ slices[2][data[5]] ^ slices[1][data[6]] ^ slices[0][data[7]] ^
                slices[7][low & 0xFF] ^ slices[6][low >> 8 & 0xFF] ^ slices[5][low >> 16 & 0xFF] ^
                slices[4][low >> 24];
    }
    for (; len > 0; data++, len--) state = update_byte(state, *data);
    return state;
}

#ifdef __x86_64__
enum { STRIPE_BYTES = 256 };

/* skips[n][b] is what the state b << 8n becomes after a stripe of zeros. */
static uint32_t skips[4][256];

static void build_skips(void) {
    static const uint8_t zeros[STRIPE_BYTES] = {0};
    for (unsigned n = 0; n < 4; n++)
        for (uint32_t byte = 0; byte < 256; byte++)
            skips[n][byte] = update_portable(byte << 8 * n, zeros, STRIPE_BYTES);
}

static inline uint32_t skip_stripe(uint32_t state) {
    return skips[0][state & 0xFF] ^ skips[1][state >> 8 & 0xFF] ^ skips[2][state >> 16 & 0xFF] ^
           skips[3][state >> 24];
}

/* The instruction takes three cycles but can start every cycle, so three stripes run at once.
 * A CRC is linear, which lets their states be joined afterwards. */
__attribute__((target("sse4.2,crc32")))
static uint32_t update_sse42(uint32_t state, const uint8_t *data, size_t len) {
    for (; len >= 3 * STRIPE_BYTES; data += 3 * STRIPE_BYTES, len -= 3 * STRIPE_BYTES) {
        uint64_t first = state, second = 0, third = 0;
        for (size_t at = 0; at < STRIPE_BYTES; at += 8) {
            first = _mm_crc32_u64(first, load_u64(data + at));
            second = _mm_crc32_u64(second, load_u64(data + STRIPE_BYTES + at));
            third = _mm_crc32_u64(third, load_u64(data + 2 * STRIPE_BYTES + at));
        }
        state = skip_stripe(skip_stripe((uint32_t)first) ^ (uint32_t)second) ^ (uint32_t)third;
    }
    uint64_t wide = state;
    for (; len >= 8; data += 8, len -= 8) wide = _mm_crc32_u64(wide, load_u64(data));
    state = (uint32_t)wide;
    for (; len > 0; data++, len--) state = _mm_crc32_u8(state, *data);
    return state;
}
#endif

/* Runs as the library loads, so no thread can see a table half built. */
__attribute__((constructor)) static void build_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int bit = 0; bit < 8; bit++)
            state = state >> 1 ^ (state & 1 ? REFLECTED_POLYNOMIAL : 0);
        slices[0][byte] = state;
    }
    for (size_t n = 1; n < 8; n++)
        for (size_t byte = 0; byte < 256; byte++)
            slices[n][byte] = update_byte(slices[n - 1][byte], 0);
#ifdef __x86_64__
    build_skips();
#endif
}

uint32_t qim_crc32c(uint32_t crc, const uint8_t *data, size_t len) {
#ifdef __x86_64__
    if (qim_simd_active() >= QIM_SIMD_SSE42) return ~update_sse42(~crc, data, len);
#endif
    return ~update_portable(~crc, data, len);
}
