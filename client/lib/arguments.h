/* Checks of arguments that several calls take. */
#ifndef SB_LIB_ARGUMENTS_H
#define SB_LIB_ARGUMENTS_H

#include <errno.h>
#include <string.h>

#include "client/lib/errmsg.h"

#define SB_MAX_STRUCT_SIZE 4096u

/* Copies a caller's struct that begins with its size. Fields that it lacks are zero. */
static inline int sb_read_sized(void *known, size_t known_size, const void *given, const char *name)
{
    size_t size = *(const size_t *)given;
    if (size < sizeof(size) || size > SB_MAX_STRUCT_SIZE)
        return sb_fail(&sb_last_error, -EINVAL, "%s->size must be sizeof(struct slotbag_%s)", name,
                       name);
    memset(known, 0, known_size);
    memcpy(known, given, size < known_size ? size : known_size);
    for (size_t at = known_size; at < size; at++)
        if (((const char *)given)[at])
            return sb_fail(&sb_last_error, -E2BIG, "%s has fields that this library lacks", name);
    return 0;
}

static inline int sb_check_timeout(int timeout_ms)
{
    return timeout_ms >= -1 ? 0
                            : sb_fail(&sb_last_error, -EINVAL,
                                      "timeout_ms is %d; -1 waits without limit", timeout_ms);
}

#endif
