/* The values that an operator has taken out of service. They are part of a pool's record. */
#ifndef SB_STORE_DRAINS_H
#define SB_STORE_DRAINS_H

#include <stdbool.h>

#include "common/error.h"
#include "common/limits.h"

#define MAX_DRAINS 1024u
#define DRAIN_REASON_SIZE 244u

struct drain {
    char value[SB_VALUE_SIZE];      /* in a pool without values, a slot's number */
    char reason[DRAIN_REASON_SIZE]; /* may be "" */
    uint32_t uid;                   /* of whoever drained it */
    int64_t at;                     /* in seconds since 1970 */
};

_Static_assert(sizeof(struct drain) == 512, "the record's format changed");

/* Start from zeroes. The list is in the order of its values, and is to be freed. */
struct drains {
    struct drain *list;
    uint32_t count;
};

/* NULL if the value is not drained. */
const struct drain *drains_find(const struct drains *drains, const char *value);

/* The list may be as it was read from a file. */
int drains_copy(struct drains *copy, const void *list, uint32_t count, struct sb_error *error);
/* Adds a drain, or replaces the one with its value. */
int drains_put(struct drains *drains, const struct drain *drain, struct sb_error *error);
void drains_remove(struct drains *drains, const char *value);

#endif
