/* SPDX-License-Identifier: MIT */
#include "comparison.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "baseline.h"
#include "number.h"
#include "os.h"

enum {
    HUNG_AFTER_S = 60,
    NAME_WIDTH = 28,
    FIGURE_WIDTH = 17,
};

unsigned forced_rounds;

static void report_hang(int signal_number)
{
    static const char message[] = "bench: a round has hung\n";

    (void)signal_number;
    (void)!write(STDERR_FILENO, message, sizeof(message) - 1);
    _exit(EXIT_FAILURE);
}

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left;
    double b = *(const double *)right;

    return (a > b) - (a < b);
}

static double sort_for_median(double series[], unsigned count)
{
    qsort(series, count, sizeof(*series), compare_doubles);
    return (series[(count - 1) / 2] + series[count / 2]) / 2;
}

/* One line of the table: a candidate, or the same in the baseline. */
struct row {
    size_t candidate;
    bool in_baseline;
    double *samples; /* figure by figure */
};

static void print_heading(const struct comparison *comparison, unsigned rounds)
{
    printf("\n%s (median of %u)\n  %-*s", comparison->title, rounds, NAME_WIDTH, "");
    for (size_t figure = 0; figure < MAX_FIGURES; figure++)
        if (comparison->figures[figure])
            printf("%*s", FIGURE_WIDTH, comparison->figures[figure]);
    printf("   range of the first\n");
}

/* Round by round, since the machine's speed changes less between neighbours than over a run. */
static void divide_by_baseline(struct candidate *candidate, const double *own,
                               const double *baseline, unsigned rounds)
{
    SB_AUTO_FREE double *ratios = allocate(rounds, sizeof(*ratios));

    for (size_t figure = 0; figure < MAX_FIGURES; figure++) {
        for (size_t round = 0; round < rounds; round++)
            ratios[round] = own[figure * rounds + round] / baseline[figure * rounds + round];
        candidate->over_baseline[figure] = sort_for_median(ratios, rounds);
    }
}

/* Takes the medians of a row's samples, and prints them. */
static void print_medians(const struct comparison *comparison, struct candidate *candidate,
                          const struct row *row, unsigned rounds)
{
    printf("  %-*s", NAME_WIDTH, row->in_baseline ? "  the baseline" : candidate->name);
    if (candidate->why_absent) {
        printf("%*s\n", FIGURE_WIDTH, candidate->why_absent);
        return;
    }
    for (size_t figure = 0; figure < MAX_FIGURES; figure++) {
        double median = sort_for_median(&row->samples[figure * rounds], rounds);

        if (!row->in_baseline)
            candidate->median[figure] = median;
        if (comparison->figures[figure])
            printf("%*s", FIGURE_WIDTH, number(median).text);
    }
    printf("   %s to %s\n", number(row->samples[0]).text, number(row->samples[rounds - 1]).text);
}

static void measure_row(const struct comparison *comparison, const struct candidate candidates[],
                        const struct row *row, double figures[])
{
    memset(figures, 0, MAX_FIGURES * sizeof(*figures));
    if (candidates[row->candidate].why_absent)
        return;
    signal(SIGALRM, report_hang);
    alarm(HUNG_AFTER_S);
    if (row->in_baseline)
        baseline_measure(row->candidate, figures);
    else
        comparison->measure(candidates[row->candidate].subject, comparison->conditions, figures);
    alarm(0);
}

static void measure_on_request(const struct comparison *comparison,
                               const struct candidate candidates[])
{
    double figures[MAX_FIGURES] = {0};

    for (struct row row = {0}; baseline_next_candidate(figures, &row.candidate);)
        measure_row(comparison, candidates, &row, figures);
}

static void measure_and_print(const struct comparison *comparison, struct candidate candidates[],
                              struct row rows[], size_t count)
{
    unsigned rounds = forced_rounds ? forced_rounds : comparison->rounds;
    size_t samples_each = (size_t)MAX_FIGURES * rounds;
    SB_AUTO_FREE double *samples = allocate(count * samples_each, sizeof(*samples));

    print_heading(comparison, rounds);
    for (size_t i = 0; i < count; i++)
        rows[i].samples = &samples[i * samples_each];
    for (size_t round = 0; round < rounds; round++) {
        for (size_t turn = 0; turn < count; turn++) {
            /* Odd rounds go backwards, so that nobody always follows the same neighbour. */
            const struct row *row = &rows[round % 2 ? count - 1 - turn : turn];
            double figures[MAX_FIGURES];

            measure_row(comparison, candidates, row, figures);
            for (size_t figure = 0; figure < MAX_FIGURES; figure++)
                row->samples[figure * rounds + round] = figures[figure];
        }
    }
    for (size_t i = 0; i < count; i++)
        if (rows[i].in_baseline)
            divide_by_baseline(&candidates[rows[i].candidate], rows[i - 1].samples, rows[i].samples,
                               rounds);
    for (size_t i = 0; i < count; i++)
        print_medians(comparison, &candidates[rows[i].candidate], &rows[i], rounds);
}

void comparison_run(const struct comparison *comparison, struct candidate candidates[],
                    size_t count)
{
    SB_AUTO_FREE struct row *rows = allocate(2 * count, sizeof(*rows));
    size_t row_count = 0;

    for (size_t i = 0; i < count; i++) {
        for (size_t figure = 0; figure < MAX_FIGURES; figure++)
            candidates[i].median[figure] = candidates[i].over_baseline[figure] = NAN;
        rows[row_count++] = (struct row){.candidate = i};
        if (candidates[i].is_slotbag && baseline_is_running())
            rows[row_count++] = (struct row){.candidate = i, .in_baseline = true};
    }
    if (baseline_is_this_process()) {
        measure_on_request(comparison, candidates);
        return;
    }
    baseline_begin_comparison();
    measure_and_print(comparison, candidates, rows, row_count);
    baseline_end_comparison();
}
