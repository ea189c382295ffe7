/* A token's value, as it is kept in the segment's data file. */
#ifndef SB_KIND_VALUE_H
#define SB_KIND_VALUE_H

#include <string.h>

#include "daemon/store/segment.h"
#include "shm/pick.h"

/* The copy ends with a NUL, whatever the file holds. It is "" for a kind that has no values. */
static inline void value_read(const struct segment *segment, uint32_t index,
                              char value[SB_VALUE_SIZE])
{
    *value = '\0';
    if (segment->bag.segment && sb_kind_traits(segment->kind)->has_values)
        memcpy(value, segment->values[index], SB_VALUE_SIZE);
    value[SB_VALUE_SIZE - 1] = '\0';
}

static inline void value_write(struct segment *segment, uint32_t index, const char *value)
{
    strncpy(segment->values[index], value, SB_VALUE_SIZE);
    sb_slot_set_value(&segment->bag, index, value);
}

#endif
