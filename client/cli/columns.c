#include "client/cli/columns.h"

#include <stdio.h>

#include "common/limits.h"
#include "common/text.h"

#define WIDEST 63 /* a pool's name */

struct cell {
    char text[SB_PRINTABLE_SIZE(SB_VALUE_SIZE)];
    int width;
};

static void fill(struct cell *cell, const char *text)
{
    cell->width = 0;
    for (const char *at = sb_printable(cell->text, sizeof(cell->text), text); *at; at++)
        cell->width += (*at & 0xc0) != 0x80;
}

int cli_widen_column(int width, const char *text)
{
    struct cell cell;
    fill(&cell, text);
    return cell.width > width && cell.width <= WIDEST ? cell.width : width;
}

void cli_print_column(const char *text, int width)
{
    struct cell cell;
    fill(&cell, text);
    printf("  %s%*s", cell.text, cell.width < width ? width - cell.width : 0, "");
}
