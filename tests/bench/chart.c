/* SPDX-License-Identifier: MIT */
/* Dots on a logarithmic scale, since the figures span four orders of magnitude. */
#include "chart.h"

#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "number.h"

enum {
    WIDTH = 720,
    ROW = 19,
    NAMES_END = 190,
    AXIS_START = 210,
    AXIS_LENGTH = 440,
};

static FILE *body;
static char *body_text;
static size_t body_length;
static int y;

static void add_row(const struct candidate *row, double value, double position)
{
    const char *style = strncmp(row->name, "slotbag", 7) ? "peer" : "own";
    double x = AXIS_START + AXIS_LENGTH * position;

    y += ROW;
    fprintf(body,
            "<g class='%s'><text x='%d' y='%d' text-anchor='end'>%s</text>"
            "<path d='M%d %dH%.0f'/><circle cx='%.0f' cy='%d' r='5'/>"
            "<text x='%.0f' y='%d'>%s</text></g>\n",
            style, NAMES_END, y, row->name, AXIS_START, y - 4, x, x, y - 4, x + 10, y,
            number(value).text);
}

void chart_add(const char *title, const struct candidate results[], size_t count, int figure)
{
    double least = INFINITY;
    double most = 0;

    if (!body && !(body = open_memstream(&body_text, &body_length)))
        err(EXIT_FAILURE, "open_memstream");
    for (size_t i = 0; i < count; i++) {
        least = fmin(least, results[i].median[figure]);
        most = fmax(most, results[i].median[figure]);
    }
    y += 2 * ROW;
    fprintf(body, "<text class='title' x='12' y='%d'>%s</text>\n", y - 4, title);
    for (size_t i = 0; i < count; i++) {
        double value = results[i].median[figure];

        if (value > 0)
            add_row(&results[i], value, log(2 * value / least) / log(2 * most / least));
    }
}

void chart_write(const char *path)
{
    if (!body)
        return;
    fclose(body);

    FILE *file = fopen(path, "we");
    if (!file)
        err(EXIT_FAILURE, "%s", path);
    fprintf(file,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' font-size='13' "
            "font-family='sans-serif'>\n<style>.peer{fill:#555}.own{fill:#0b5fc4;font-weight:bold}"
            ".title{font-weight:bold}path{stroke:#ddd}</style>\n"
            "<rect width='100%%' height='100%%' fill='white'/>\n%s"
            "<text class='peer' x='%d' y='%d'>Less is better. Logarithmic scales.</text>\n</svg>\n",
            WIDTH, y + 2 * ROW, body_text, AXIS_START, y + 3 * ROW / 2);
    if (fclose(file) != 0)
        err(EXIT_FAILURE, "%s", path);
    free(body_text);
    printf("\nThe chart is in %s\n", path);
}
