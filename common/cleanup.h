/* Descriptors and memory that are released when they go out of scope. */
#ifndef SB_COMMON_CLEANUP_H
#define SB_COMMON_CLEANUP_H

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* `unused`: clang 14 does not count the release as a use. */
#define SB_AUTO_CLOSE __attribute__((cleanup(sb_close), unused))
#define SB_AUTO_FREE __attribute__((cleanup(sb_free), unused))

#define SB_LENGTH(array) (sizeof(array) / sizeof((array)[0]))

static inline void sb_close(int *fd)
{
    int saved = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = saved;
}

static inline void sb_free(void *pointer)
{
    free(*(void **)pointer);
}

/* Hands a descriptor on, out of its scope. */
static inline int sb_take_fd(int *fd)
{
    int taken = *fd;
    *fd = -1;
    return taken;
}

#endif
