#define NCURSES_WIDECHAR 1
#include "client/cli/top/screen.h"

#include <curses.h>
#include <langinfo.h>
#include <locale.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "common/clock.h"

#define LONGEST_TEXT 1024
#define EIGHTHS 8

struct glyphs {
    const char *levels[EIGHTHS + 1];
    const char *full;
    const char *empty;
    const char *rule;
    const char *cut;
};

static const struct glyphs unicode = {
    {" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"}, "■", "·", "─", "…"};
static const struct glyphs ascii = {
    {" ", "_", "_", ".", ".", ":", ":", "|", "|"}, "#", ".", "-", "~"};
static const struct glyphs *glyphs;

static const struct {
    attr_t attributes;
    short color; /* black is the terminal's own */
} styles[] = {
    [STYLE_PLAIN] = {A_NORMAL, COLOR_BLACK},    [STYLE_FAINT] = {A_DIM, COLOR_BLACK},
    [STYLE_STRONG] = {A_BOLD, COLOR_BLACK},     [STYLE_HEADING] = {A_BOLD, COLOR_CYAN},
    [STYLE_CHOSEN] = {A_REVERSE, COLOR_BLACK},  [STYLE_GOOD] = {A_NORMAL, COLOR_GREEN},
    [STYLE_WARNING] = {A_NORMAL, COLOR_YELLOW}, [STYLE_BAD] = {A_BOLD, COLOR_RED},
    [STYLE_GRAPH] = {A_NORMAL, COLOR_CYAN},
};
static bool in_color;

bool screen_open(void)
{
    setlocale(LC_CTYPE, "");
    glyphs = strcmp(nl_langinfo(CODESET), "UTF-8") ? &ascii : &unicode;
    if (!newterm(NULL, stdout, stdin))
        return false;
    cbreak();
    noecho();
    keypad(stdscr, true);
    curs_set(0);
    const char *no_color = getenv("NO_COLOR");
    in_color = !(no_color && *no_color) && start_color() == OK && use_default_colors() == OK;
    for (short color = COLOR_RED; in_color && color <= COLOR_WHITE; color++)
        init_pair(color, color, -1);
    return true;
}

void screen_close(void)
{
    endwin();
}

struct area screen_clear(void)
{
    erase();
    return (struct area){0, 0, LINES, COLS};
}

void screen_show(void)
{
    refresh();
}

static int within(int wanted, int most)
{
    return larger(0, smaller(wanted, most));
}

struct area take_rows(struct area *area, int height)
{
    struct area part = *area;
    part.height = within(height, area->height);
    area->top += part.height;
    area->height -= part.height;
    return part;
}

struct area take_last_row(struct area *area)
{
    struct area last = *area;
    *area = take_rows(&last, area->height - 1);
    return last;
}

struct area take_columns(struct area *area, int width)
{
    struct area part = *area;
    part.width = within(width, area->width);
    area->left += part.width;
    area->width -= part.width;
    return part;
}

static void use(enum style style)
{
    attr_set(styles[style].attributes, (short)(in_color ? styles[style].color : 0), NULL);
}

static void repeat(struct area *row, enum style style, const char *glyph, int count)
{
    struct area part = take_columns(row, count);
    use(style);
    for (int i = 0; part.height && i < part.width; i++)
        mvaddstr(part.top, part.left + i, glyph);
}

struct text {
    wchar_t characters[LONGEST_TEXT];
    int width;
};

/* What the locale cannot show becomes a question mark. */
__attribute__((format(printf, 2, 0))) static void compose(struct text *text, const char *format,
                                                          va_list arguments)
{
    char raw[LONGEST_TEXT];
    char printable[LONGEST_TEXT];
    vsnprintf(raw, sizeof(raw), format, arguments);
    wchar_t *next = text->characters;
    text->width = 0;
    for (const char *at = sb_printable(printable, sizeof(printable), raw); *at; next++) {
        int length = mbtowc(next, at, strlen(at));
        if (length < 1 || wcwidth(*next) < 0)
            *next = L'?';
        at += length < 1 ? 1 : length;
        text->width += wcwidth(*next);
    }
    *next = L'\0';
}

static void draw(struct area *row, enum style style, const struct text *text)
{
    bool cut = text->width > row->width;
    int count = 0;
    int width = 0;
    while (text->characters[count] && width + wcwidth(text->characters[count]) <= row->width - cut)
        width += wcwidth(text->characters[count++]);
    struct area part = take_columns(row, width);
    use(style);
    if (part.height && width)
        mvaddnwstr(part.top, part.left, text->characters, count);
    repeat(row, style, glyphs->cut, cut ? row->width : 0);
}

void put(struct area *row, enum style style, const char *format, ...)
{
    struct text text;
    va_list arguments;
    va_start(arguments, format);
    compose(&text, format, arguments);
    va_end(arguments);
    draw(row, style, &text);
}

void put_cell(struct area *row, int width, enum style style, const char *format, ...)
{
    struct text text;
    va_list arguments;
    va_start(arguments, format);
    compose(&text, format, arguments);
    va_end(arguments);
    struct area cell = take_columns(row, abs(width));
    repeat(&cell, style, " ", width > 0 ? cell.width - text.width : 0);
    draw(&cell, style, &text);
    repeat(&cell, style, " ", cell.width);
    take_columns(row, 1);
}

static int filled(double share, int steps)
{
    int count = share < 1 ? (int)(share * steps) : steps;
    return share > 0 && !count ? 1 : count;
}

void put_bar(struct area *row, int width, enum style style, double share)
{
    repeat(row, style, glyphs->full, filled(share, width));
    repeat(row, STYLE_FAINT, glyphs->empty, width - filled(share, width));
    take_columns(row, 1);
}

void put_rule(struct area *row)
{
    repeat(row, STYLE_FAINT, glyphs->rule, row->width);
}

void put_column(struct area *graph, double share)
{
    struct area column = take_columns(graph, 1);
    for (int left = filled(share, column.height * EIGHTHS); column.height; left -= EIGHTHS) {
        struct area cell = take_last_row(&column);
        repeat(&cell, STYLE_GRAPH, glyphs->levels[within(left, EIGHTHS)], 1);
    }
}

struct sb_short_text time_text(int64_t ns)
{
    struct sb_short_text words = {"-"};
    if (ns >= SB_US)
        return sb_time_text(ns);
    if (ns >= 0)
        snprintf(words.text, sizeof(words.text), "%dns", (int)ns);
    return words;
}

struct sb_short_text age_text(int64_t ns)
{
    return ns >= 0 && ns < SB_SECOND / 5 ? (struct sb_short_text){"<0.2s"} : time_text(ns);
}

struct sb_short_text count_text(double count)
{
    static const char *const units[] = {"", "k", "M", "G", "T", "P", "E"};
    struct sb_short_text words = {"-"};
    size_t unit = 0;
    for (; count >= (unit ? 1000 : 100000) && unit < 6; unit++)
        count /= 1000;
    if (count >= 0)
        snprintf(words.text, sizeof(words.text), "%.*f%s", unit && count < 100, count, units[unit]);
    return words;
}
