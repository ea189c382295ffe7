/* Columns of text that others have chosen, made safe for a terminal. */
#ifndef SB_CLI_COLUMNS_H
#define SB_CLI_COLUMNS_H

/* The width that has room for this text too, unless it is very long. */
int cli_widen_column(int width, const char *text);
/* After two spaces. Text that is wider than the column overruns it. */
void cli_print_column(const char *text, int width);

#endif
