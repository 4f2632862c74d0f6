/* What the C fuzzers share: checks, input in pieces, and allocations that fail on demand. */
#ifndef FUZZ_HARNESS_H
#define FUZZ_HARNESS_H

#include <stdlib.h>

#include "bytes.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len);

#define CHECK(condition) ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, #condition))
_Noreturn void check_failed(const char *file, int line, const char *condition);

/* A copy in an allocation of just that size, so that ASan sees a read past its end. */
uint8_t *exact_copy(slice data);
/* A little-endian number, with zeros for the bytes that the input lacks. */
uint64_t take_number(reader *in, size_t width);
/* The input up to the next separator. Unlike a length, that survives inserted bytes. */
slice take_piece(reader *in);

/* The build sends native/'s allocations here. Between these two calls the chosen one fails, and
 * so does any that is large enough to slow the fuzzer down. */
void enter_core(void);
int64_t leave_core(int64_t result);
/* A call into the core, which may say QIM_NO_MEMORY only if an allocation failed. */
#define CORE(call) (enter_core(), leave_core(call))
/* Counted from 1. 0: none. */
void fail_allocation(uint64_t number);
void *fuzz_malloc(size_t size);
void *fuzz_calloc(size_t count, size_t size);
void *fuzz_realloc(void *old, size_t size);

#endif
