/* SPDX-License-Identifier: MIT */
#include "target.h"

#include <err.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "number.h"

#define ROW "  %-11s %-46s %8s  %2s %-6s %s\n"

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

static void add_row(const char *what, double value, const char *relation, double bound, bool met)
{
    struct number measured = number(value);
    const char *verdict = met ? "met" : "MISSED";
    char bound_text[16];

    snprintf(bound_text, sizeof(bound_text), "%g", bound);
    fprintf(rows, ROW, current_benchmark, what, isnan(value) ? "-" : measured.text, relation,
            bound_text, isnan(value) ? "not measured" : verdict);
}

void target_at_least(const char *what, double value, double bound)
{
    add_row(what, value, ">=", bound, value >= bound);
}

void target_at_most(const char *what, double value, double bound)
{
    add_row(what, value, "<=", bound, value <= bound);
}

void targets_print(void)
{
    fclose(rows);
    rows = NULL;
    printf("\nTargets\n" ROW "%s", "", "", "measured", "", "target", "verdict", rows_text);
    free(rows_text);
}
