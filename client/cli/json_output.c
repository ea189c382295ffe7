#include "client/cli/json_output.h"

#include <string.h>

#include "client/cli/cli.h"
#include "common/clock.h"
#include "common/text.h"

/* ASCII, so that no control of any kind reaches a terminal. */
#define JSON_FLAGS (JSON_ENSURE_ASCII | JSON_REAL_PRECISION(14))

json_t *text_of(const char *bytes)
{
    size_t size = SB_PRINTABLE_SIZE(strlen(bytes) + 1);
    SB_AUTO_FREE char *text = or_die(malloc(size));
    return json_string(sb_valid_utf8(text, size, bytes));
}

json_t *text_or_nothing(const char *bytes)
{
    return *bytes ? text_of(bytes) : NULL;
}

json_t *true_or_nothing(bool is_so)
{
    return is_so ? json_true() : NULL;
}

json_t *words_of(const char *bytes, size_t length)
{
    json_t *words = or_die(json_array());
    for (const char *word = bytes; word < bytes + length; word += strlen(word) + 1)
        json_array_append_new(words, text_of(word));
    return words;
}

json_t *command_json(const struct sb_job_record *job)
{
    return json_pack("{s:o, s:o*}", "command", words_of(job->text, job->command_length),
                     "command_is_cut", true_or_nothing(job->flags & SB_JOB_COMMAND_IS_CUT));
}

double seconds_of(int64_t ns)
{
    int64_t ms = ns / SB_MS;
    return (double)ms / 1000;
}

json_t *merged(json_t *first, json_t *second)
{
    return or_die(json_object_update_new(first, second) == 0 ? first : NULL);
}

char *json_fields(json_t *object)
{
    char *text = or_die(json_dumps(or_die(object), JSON_FLAGS | JSON_EMBED));
    json_decref(object);
    return text;
}

void json_print(const char *before, json_t *json, size_t flags)
{
    fputs(before, stdout);
    json_dumpf(or_die(json), stdout, JSON_FLAGS | flags);
    json_decref(json);
}
