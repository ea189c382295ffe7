/* Numbers as people write them, read the same in every locale. */
#ifndef SB_COMMON_QUANTITY_H
#define SB_COMMON_QUANTITY_H

#include <stdint.h>

enum sb_quantity {
    SB_PLAIN_NUMBER, /* 8 */
    SB_BYTES,        /* 4096, 64K, 1.5GiB: all units are powers of 1024 */
    SB_DURATION,     /* 250ms, 1.5s, 10m, 0: in nanoseconds */
    SB_SECONDS,      /* as SB_DURATION, but a bare number is seconds */
};

/* 0, -EINVAL if it is not of that form, or -ERANGE if it overflows. */
int sb_parse_quantity(const char *text, enum sb_quantity kind, uint64_t *value);

#endif
