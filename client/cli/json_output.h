/* What the commands that print JSON share. */
#ifndef SB_CLI_JSON_OUTPUT_H
#define SB_CLI_JSON_OUTPUT_H

#include <jansson.h>

#include "common/job_record.h"

/* For any bytes: those that are not UTF-8 become \xNN. */
json_t *text_of(const char *bytes);
/* NULL for "", which json_pack() leaves out. */
json_t *text_or_nothing(const char *bytes);
json_t *true_or_nothing(bool is_so);
/* A list of the words in these bytes, each of which ends with a NUL. */
json_t *words_of(const char *bytes, size_t length);
json_t *command_json(const struct sb_job_record *job);

/* To the millisecond. */
double seconds_of(int64_t ns);

/* Gives the first, with the fields of the second. */
json_t *merged(json_t *first, json_t *second);
/* Releases it, and gives its text without the braces. The caller frees that. */
char *json_fields(json_t *object);
/* Releases it. With JSON_EMBED an object goes out without its braces, so that more can follow. */
void json_print(const char *before, json_t *json, size_t flags);

#endif
