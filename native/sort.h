/* Sorts references by key, a radix pass for each byte that differs. Flushes spend long here. */
#ifndef QIM_SORT_H
#define QIM_SORT_H

#include "bytes.h"

/* Writes or finds the key of an item. `scratch` has 32 bytes. */
typedef slice (*key_function)(const void *context, const void *item, uint8_t *scratch);

/* Keys must be distinct. False if memory ran out. */
bool sort_by_key(const void **items, size_t count, key_function key_of, const void *context);

#endif
