#include "common/values.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"

#define MAX_DIGITS 18

bool sb_is_range(const char *item)
{
    size_t first_length = strspn(item, SB_DIGITS);
    const char *hyphen = item + first_length + strspn(item + first_length, SB_SPACE);
    if (!first_length || *hyphen != '-')
        return false;
    const char *second = hyphen + 1 + strspn(hyphen + 1, SB_SPACE);
    return *second && !second[strspn(second, SB_DIGITS)];
}

static int begin_range(struct sb_values *values, struct sb_error *error)
{
    const char *item = values->value;
    size_t first_length = strspn(item, SB_DIGITS);
    const char *second = strpbrk(item + first_length, SB_DIGITS);
    size_t second_length = strlen(second);
    if (first_length > MAX_DIGITS || second_length > MAX_DIGITS)
        return sb_fail(error, -EINVAL, "values: the range '%s' has numbers that are too large",
                       item);
    uint64_t first = strtoull(item, NULL, 10);
    uint64_t last = strtoull(second, NULL, 10);
    if (last < first)
        return sb_fail(error, -EINVAL, "values: the range '%s' runs backwards", item);
    values->number = first;
    values->in_range = last - first + 1;
    values->width = item[0] == '0' ? (int)first_length : 0;
    return 0;
}

static int read_item(struct sb_values *values, struct sb_error *error)
{
    const char *item = values->rest;
    if (!item || !*item)
        return 0;
    const char *end = strchrnul(item, ',');
    values->rest = end + (*end == ',');
    bool quoted = *item == '"';
    size_t length = 0;
    for (const char *at = item + quoted; at < end - quoted; at += 1 + (*at == '"')) {
        if (length == SB_VALUE_SIZE - 1)
            return sb_fail(error, -EINVAL, "values: '%.32s...' is longer than %u bytes",
                           item + quoted, SB_VALUE_SIZE - 1);
        values->value[length++] = *at;
    }
    values->value[length] = '\0';
    int rc = !quoted && sb_is_range(values->value) ? begin_range(values, error) : 0;
    return rc < 0 ? rc : 1;
}

int sb_values_next(struct sb_values *values, struct sb_error *error)
{
    int rc = values->in_range ? 1 : read_item(values, error);
    if (rc == 1 && values->in_range) {
        snprintf(values->value, sizeof(values->value), "%0*" PRIu64, values->width,
                 values->number++);
        values->in_range--;
    }
    return rc;
}

int sb_values_count(const char *list, struct sb_error *error)
{
    struct sb_values values = {.rest = list};
    uint64_t count = 0;
    int rc = 0;
    while ((rc = read_item(&values, error)) == 1) {
        count += values.in_range ? values.in_range : 1;
        values.in_range = 0;
        if (count > SB_MAX_SLOTS)
            return sb_fail(error, -EINVAL, "values: a pool has at most %u slots", SB_MAX_SLOTS);
    }
    return rc < 0 ? rc : (int)count;
}

bool sb_values_have(const char *list, const char *value)
{
    struct sb_values values = {.rest = list};
    struct sb_error ignored;
    while (sb_values_next(&values, &ignored) == 1)
        if (!strcmp(values.value, value))
            return true;
    return false;
}

uint64_t sb_value_hash(const char *value)
{
    uint64_t hash = 1;
    for (const char *at = value; *at; at++) {
        hash = (hash + (unsigned char)*at) * UINT64_C(0x9e3779b97f4a7c15);
        hash = (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
        hash ^= hash >> 29;
    }
    return hash;
}

/* A sum of hashes, in which order does not count. Two lists collide once in 2^64. */
static uint64_t fingerprint(const char *list)
{
    struct sb_values values = {.rest = list};
    struct sb_error ignored;
    uint64_t sum = 0;
    while (sb_values_next(&values, &ignored) == 1)
        sum += sb_value_hash(values.value);
    return sum;
}

bool sb_values_are_same(const char *first, const char *second)
{
    return !strcmp(first, second) || fingerprint(first) == fingerprint(second);
}

bool sb_values_are_in_same_order(const char *first, const char *second)
{
    struct sb_values a = {.rest = first};
    struct sb_values b = {.rest = second};
    struct sb_error ignored;
    int more = 0;
    while ((more = sb_values_next(&a, &ignored)) == sb_values_next(&b, &ignored))
        if (more != 1 || strcmp(a.value, b.value) != 0)
            return more == 0;
    return false;
}
