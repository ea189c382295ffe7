/* The parts of the JSON format that the timeline is made of too. */
#ifndef SB_TRACE_JSON_H
#define SB_TRACE_JSON_H

#include <jansson.h>
#include <stdio.h>

#include "client/cli/trace/record.h"

json_t *json_of_record(const struct record *record);
/* For any bytes; NULL gives null. */
json_t *json_of_text(const char *text);
/* Writes it as one line, and releases it. */
void json_put_line(FILE *out, json_t *value);

#endif
