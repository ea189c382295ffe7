/* The trace as one JSON object a line. The timeline uses its parts too. */
#ifndef SB_TRACE_JSON_H
#define SB_TRACE_JSON_H

#include <jansson.h>
#include <stdio.h>

#include "client/cli/trace/record.h"

extern const struct format json_format;

json_t *json_of_record(const struct record *record);
/* For any bytes; NULL gives null. */
json_t *json_of_text(const char *text);
/* Writes it as one line, and releases it. */
void json_put_line(FILE *out, json_t *value);

#endif
