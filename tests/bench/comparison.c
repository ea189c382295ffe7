/* SPDX-License-Identifier: MIT */
#include "comparison.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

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

static size_t count_figures(const struct comparison *comparison)
{
    size_t count = 0;

    while (count < MAX_FIGURES && comparison->figures[count])
        count++;
    return count;
}

static void print_heading(const struct comparison *comparison, unsigned rounds)
{
    printf("\n%s (median of %u)\n  %-*s", comparison->title, rounds, NAME_WIDTH, "");
    for (size_t figure = 0; figure < count_figures(comparison); figure++)
        printf("%*s", FIGURE_WIDTH, comparison->figures[figure]);
    printf("   range of the first\n");
}

/* Takes the medians of a candidate's samples, which lie figure by figure, and prints its row. */
static void print_medians(const struct comparison *comparison, struct candidate *candidate,
                          double *samples, unsigned rounds)
{
    printf("  %-*s", NAME_WIDTH, candidate->name);
    if (candidate->why_absent) {
        for (size_t figure = 0; figure < MAX_FIGURES; figure++)
            candidate->median[figure] = NAN;
        printf("%*s\n", FIGURE_WIDTH, candidate->why_absent);
        return;
    }
    for (size_t figure = 0; figure < count_figures(comparison); figure++) {
        double *series = &samples[figure * rounds];

        qsort(series, rounds, sizeof(*series), compare_doubles);
        candidate->median[figure] = (series[(rounds - 1) / 2] + series[rounds / 2]) / 2;
        printf("%*s", FIGURE_WIDTH, number(candidate->median[figure]).text);
    }
    printf("   %s to %s\n", number(samples[0]).text, number(samples[rounds - 1]).text);
}

void comparison_run(const struct comparison *comparison, struct candidate candidates[],
                    size_t count)
{
    unsigned rounds = forced_rounds ? forced_rounds : comparison->rounds;
    size_t samples_each = (size_t)MAX_FIGURES * rounds;
    double *samples = allocate(count * samples_each, sizeof(*samples));

    print_heading(comparison, rounds);
    signal(SIGALRM, report_hang);
    for (size_t round = 0; round < rounds; round++) {
        for (size_t turn = 0; turn < count; turn++) {
            /* Odd rounds go backwards, so that nobody always follows the same neighbour. */
            size_t who = round % 2 ? count - 1 - turn : turn;
            double figures[MAX_FIGURES] = {0};

            if (candidates[who].why_absent)
                continue;
            alarm(HUNG_AFTER_S);
            comparison->measure(candidates[who].subject, comparison->conditions, figures);
            for (size_t figure = 0; figure < MAX_FIGURES; figure++)
                samples[who * samples_each + figure * rounds + round] = figures[figure];
        }
    }
    alarm(0);
    for (size_t who = 0; who < count; who++)
        print_medians(comparison, &candidates[who], &samples[who * samples_each], rounds);
    free(samples);
}
