/* The configuration file's form for any value at all: `NAME.escaped = TEXT`. */
#ifndef SB_API_CONFIG_ESCAPE_H
#define SB_API_CONFIG_ESCAPE_H

#include <stdio.h>

#include "common/error.h"

/* The length of NAME, if the text begins with NAME.escaped as a whole word; else 0. */
size_t config_escaped_name_length(const char *text);

/* In place. `name` is for the error. */
int config_unescape(char *value, const char *name, struct sb_error *error);
/* Writes the whole line, in ASCII. */
void config_write_escaped(FILE *out, const char *name, const char *value);

#endif
