/* Stateless kernels. cffi reads this file, so it holds only plain declarations. */
#ifndef QIM_KERNELS_H
#define QIM_KERNELS_H
#include <stddef.h>
#include <stdint.h>

#endif
