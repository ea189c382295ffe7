/* The helper keeps nothing, so it answers a lack of memory by exiting, and is started again. */
#ifndef SB_CLUSTER_MEMORY_H
#define SB_CLUSTER_MEMORY_H

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((returns_nonnull)) static inline void *allocated(void *memory)
{
    if (!memory)
        abort();
    return memory;
}

/* An array of zeroes, which may be empty. */
#define ZEROES(type, count) ((type *)allocated(calloc((size_t)(count) + 1, sizeof(type))))

/* Both lengthen an array that only they have made by one element of zeroes, and point to it. */
#define INSERT(array, count, at)                                                                   \
    ({                                                                                             \
        size_t at_ = (at);                                                                         \
        (array) = with_gap((array), (count)++, at_, sizeof(*(array)));                             \
        &(array)[at_];                                                                             \
    })
#define APPEND(array, count) INSERT(array, count, count)

static inline void *with_gap(void *array, size_t count, size_t at, size_t element)
{
    char *bytes = array;
    if (!bytes || !(count & (count - 1))) /* it has room up to the next power of two */
        bytes = allocated(reallocarray(bytes, count ? 2 * count : 1, element));
    memmove(bytes + (at + 1) * element, bytes + at * element, (count - at) * element);
    memset(bytes + at * element, 0, element);
    return bytes;
}

__attribute__((format(printf, 1, 2))) static inline char *formatted(const char *format, ...)
{
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return allocated(length < 0 ? NULL : text);
}

#endif
