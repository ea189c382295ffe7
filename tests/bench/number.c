/* SPDX-License-Identifier: MIT */
#include "number.h"

#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "os.h"

struct number number(double value)
{
    static const char *const prefixes[] = {"", " k", " M", " G"};
    struct number result;
    size_t prefix = 0;

    if (isnan(value))
        return (struct number){"-"};
    if (value >= 10000)
        for (; value >= 1000 && prefix + 1 < SB_LENGTH(prefixes); prefix++)
            value /= 1000;

    int decimals = (fabs(value) < 100) + (fabs(value) < 10) + (fabs(value) < 1);
    snprintf(result.text, sizeof(result.text), "%.*f%s", decimals, value, prefixes[prefix]);
    return result;
}

int64_t take_number(const char **text)
{
    char *end;
    int64_t value = strtoll(*text, &end, 10);

    if (end == *text)
        errx(EXIT_FAILURE, "expected a number, not \"%s\"", *text);
    *text = end;
    return value;
}
