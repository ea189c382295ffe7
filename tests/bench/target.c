/* SPDX-License-Identifier: MIT */
#include "target.h"

#include <err.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "number.h"

#define ROW "  %-17s %-46s %8s  %-8s %-12s %s\n"

static const char *current_benchmark;
static FILE *rows;
static char *rows_text;
static size_t rows_length;

void targets_begin(const char *benchmark)
{
    current_benchmark = benchmark;
    if (!rows)
        rows = open_memstream(&rows_text, &rows_length);
    if (!rows)
        err(EXIT_FAILURE, "open_memstream");
}

static void add_row(const char *what, double value, const char *relation, double bound, bool met,
                    double aim)
{
    const char *verdict = isnan(bound) ? "" : met ? "met" : "MISSED";
    char bound_text[16] = "";
    char aim_text[32] = "";

    if (!isnan(bound))
        snprintf(bound_text, sizeof(bound_text), "%s %g", relation, bound);
    if (!isnan(aim))
        snprintf(aim_text, sizeof(aim_text), "%g%s", aim,
                 isnan(value)   ? ""
                 : value >= aim ? ", reached"
                                : ", not reached");
    fprintf(rows, ROW, current_benchmark, what, number(value).text, bound_text,
            isnan(value) ? "not measured" : verdict, aim_text);
}

void target_at_least(const char *what, double value, double bound)
{
    target_with_aim(what, value, bound, NAN);
}

void target_at_most(const char *what, double value, double bound)
{
    add_row(what, value, "<=", bound, value <= bound, NAN);
}

void target_with_aim(const char *what, double value, double bound, double aim)
{
    add_row(what, value, ">=", bound, value >= bound, aim);
}

void target_report(const char *what, double value)
{
    if (!isnan(value))
        target_with_aim(what, value, NAN, NAN);
}

void targets_print(void)
{
    fclose(rows);
    rows = NULL;
    printf("\nTargets\n" ROW "%s", "", "", "measured", "target", "verdict", "aim", rows_text);
    free(rows_text);
}
