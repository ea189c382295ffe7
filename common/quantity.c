#include "common/quantity.h"

#include <errno.h>
#include <stdbool.h>
#include <string.h>
#include <strings.h>

#include "common/cleanup.h"
#include "common/clock.h"

static uint64_t bytes_unit(const char *unit)
{
    static const char prefixes[] = "kmgtpe";
    if (!*unit || !strcasecmp(unit, "b"))
        return 1;
    const char *prefix = strchr(prefixes, *unit | 0x20);
    if (!prefix || (unit[1] && strcasecmp(unit + 1, "b") != 0 && strcasecmp(unit + 1, "ib") != 0))
        return 0;
    return UINT64_C(1) << (10 * (prefix - prefixes + 1));
}

static uint64_t time_unit(const char *unit)
{
    static const struct {
        const char *name;
        int64_t ns;
    } units[] = {{"ns", 1},
                 {"us", SB_US},
                 {"µs", SB_US},
                 {"ms", SB_MS},
                 {"s", SB_SECOND},
                 {"sec", SB_SECOND},
                 {"m", 60 * SB_SECOND},
                 {"min", 60 * SB_SECOND},
                 {"h", 3600 * SB_SECOND},
                 {"d", 86400 * SB_SECOND}};
    for (size_t i = 0; i < SB_LENGTH(units); i++)
        if (!strcasecmp(unit, units[i].name))
            return (uint64_t)units[i].ns;
    return 0;
}

/* What one of the unit is worth, or 0 if there is no such unit. */
static uint64_t unit_worth(enum sb_quantity kind, const char *unit, bool is_zero)
{
    if (kind == SB_BYTES)
        return bytes_unit(unit);
    if (kind == SB_PLAIN_NUMBER)
        return !*unit;
    return !*unit && (is_zero || kind == SB_SECONDS) ? SB_SECOND : time_unit(unit);
}

int sb_parse_quantity(const char *text, enum sb_quantity kind, uint64_t *value)
{
    uint64_t digits = 0;
    uint64_t divisor = 1;
    bool after_point = false;
    bool any = false;
    for (;; text++) {
        if (*text == '.' && !after_point && kind != SB_PLAIN_NUMBER) {
            after_point = true;
            continue;
        }
        if (*text < '0' || *text > '9')
            break;
        any = true;
        if (after_point && (divisor > UINT64_MAX / 100 || digits > UINT64_MAX / 100))
            continue; /* finer than a byte or a nanosecond */
        divisor *= after_point ? 10 : 1;
        if (__builtin_mul_overflow(digits, 10, &digits) ||
            __builtin_add_overflow(digits, *text - '0', &digits))
            return -ERANGE;
    }
    uint64_t worth = unit_worth(kind, text + strspn(text, " \t"), digits == 0);
    if (!any || !worth || (after_point && worth == 1))
        return -EINVAL;
    unsigned __int128 total = ((unsigned __int128)digits * worth + divisor - 1) / divisor;
    if (total > UINT64_MAX)
        return -ERANGE;
    *value = (uint64_t)total;
    return 0;
}
