/* Drawing: text that cannot act on the terminal or overflow its area, bars and graphs. */
#ifndef SB_TOP_SCREEN_H
#define SB_TOP_SCREEN_H

#include <stdbool.h>
#include <stdint.h>

#include "common/text.h"

enum style {
    STYLE_PLAIN,
    STYLE_FAINT,
    STYLE_STRONG,
    STYLE_HEADING,
    STYLE_CHOSEN,
    STYLE_GOOD,
    STYLE_WARNING,
    STYLE_BAD,
    STYLE_GRAPH,
};

/* What is left of a rectangle. Whatever is drawn in it is cut to fit. */
struct area {
    int top;
    int left;
    int height;
    int width;
};

static inline int larger(int a, int b)
{
    return a > b ? a : b;
}

static inline int smaller(int a, int b)
{
    return a < b ? a : b;
}

/* False if the terminal is of an unknown kind. */
bool screen_open(void);
void screen_close(void);

/* Begins a frame, and gives all of the screen. */
struct area screen_clear(void);
void screen_show(void);

/* Each cuts a part off the area, as large as asked if there is that much. */
struct area take_rows(struct area *area, int height);
struct area take_last_row(struct area *area);
struct area take_columns(struct area *area, int width);

/* These draw at the start of a row, and leave the rest of it. */
void put(struct area *row, enum style style, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Padded, and followed by a space. As in printf, a negative width puts the text on the left. */
void put_cell(struct area *row, int width, enum style style, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
void put_bar(struct area *row, int width, enum style style, double share);
/* Fills the rest of the row with a line. */
void put_rule(struct area *row);

/* One column of a graph, filled from the bottom; any share above 0 shows. */
void put_column(struct area *graph, double share);

/* Both give "-" for a number below zero. */
struct sb_short_text time_text(int64_t ns);
struct sb_short_text count_text(double count);
/* Ages come from the daemon's sweeps, and are no finer than those. */
struct sb_short_text age_text(int64_t ns);

#endif
