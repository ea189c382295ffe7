/* Tables that grow with use, so that unused capacity costs nothing. */
#ifndef SB_OS_ARRAY_H
#define SB_OS_ARRAY_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Makes room for `needed` elements, the new ones zeroed. False if there is no memory. */
#define ARRAY_GROW(array, count, needed)                                                           \
    array_grow((void *)&(array), &(count), (needed), sizeof(__typeof__((array)[0])))

static inline bool array_grow(void *pointer, uint32_t *count, uint32_t needed, size_t element)
{
    if (needed <= *count)
        return true;
    uint32_t grown = needed > *count + *count / 2 ? needed : *count + *count / 2;
    char *array = NULL;
    memcpy(&array, pointer, sizeof(array));
    array = reallocarray(array, grown, element);
    if (!array)
        return false;
    memset(array + *count * element, 0, (grown - *count) * element);
    memcpy(pointer, &array, sizeof(array));
    *count = grown;
    return true;
}

#endif
