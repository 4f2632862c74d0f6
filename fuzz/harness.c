#include "harness.h"

#include <stdio.h>

#include "engine.h"

enum { ALLOCATION_MAX_BYTES = 4 << 20 };

static const uint8_t SEPARATOR[4] = {0xC1, 'C', 'U', 'T'}; /* seeds.py has it too */

static uint64_t countdown;
static bool in_core, refused;

void check_failed(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: check failed: %s\n", file, line, condition);
    abort();
}

uint8_t *exact_copy(slice data) {
    uint8_t *copy = malloc(data.len);
    if (data.len) memcpy(copy, data.at, data.len);
    return copy;
}

uint64_t take_number(reader *in, size_t width) {
    uint8_t padded[8] = {0};
    slice taken = read_bytes(in, width < in->left ? width : in->left);
    if (taken.len) memcpy(padded, taken.at, taken.len);
    return load_u64(padded);
}

slice take_piece(reader *in) {
    for (size_t len = 0; len + sizeof SEPARATOR <= in->left; len++) {
        if (load_u32(in->at + len) != load_u32(SEPARATOR)) continue;
        slice piece = read_bytes(in, len);
        read_bytes(in, sizeof SEPARATOR);
        return piece;
    }
    return read_bytes(in, in->left);
}

void enter_core(void) {
    in_core = true;
    refused = false;
}

int64_t leave_core(int64_t result) {
    in_core = false;
    CHECK(result != QIM_NO_MEMORY || refused);
    return result;
}

void fail_allocation(uint64_t number) { countdown = number; }

static bool refuses(size_t size) {
    bool fails = in_core && ((countdown && !--countdown) || size > ALLOCATION_MAX_BYTES);
    refused |= fails;
    return fails;
}

void *fuzz_malloc(size_t size) { return refuses(size) ? NULL : malloc(size); }

void *fuzz_calloc(size_t count, size_t size) {
    return refuses(count * size) ? NULL : calloc(count, size);
}

void *fuzz_realloc(void *old, size_t size) { return refuses(size) ? NULL : realloc(old, size); }
