/* The values of a list in its stored form (see list.h): "a,b,c", "9000-9015", or a mixture. */
#ifndef SB_COMMON_VALUES_H
#define SB_COMMON_VALUES_H

#include <stdbool.h>

#include "common/error.h"
#include "common/limits.h"

/* Start with {.rest = list}; NULL is an empty one. */
struct sb_values {
    const char *rest;
    char value[SB_VALUE_SIZE];
    uint64_t in_range; /* values of a range still to come */
    uint64_t number;
    int width;
};

/* An item is a range only if it is digits, a hyphen and digits: "gpu-0" is a value. */
bool sb_is_range(const char *item);

/* 1 with the next value in values->value, 0 at the end, or -EINVAL. */
int sb_values_next(struct sb_values *values, struct sb_error *error);

/* How many values a list has, from 1 to SB_MAX_SLOTS, or -EINVAL. */
int sb_values_count(const char *list, struct sb_error *error);

bool sb_values_have(const char *list, const char *value);

/* Segments keep these, so a change here is a new SB_LAYOUT_VERSION. */
uint64_t sb_value_hash(const char *value);

/* Whether two valid lists have the same values, each as often, in any order or spelling. */
bool sb_values_are_same(const char *first, const char *second);

bool sb_values_are_in_same_order(const char *first, const char *second);

#endif
