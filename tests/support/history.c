#include "tests/support/history.h"

void tell_jobs_to_end(void)
{
    write_file(sandbox_path("told"), "");
}

static void release(void *json)
{
    json_decref(json);
}

const json_t *history_in(struct result result)
{
    json_t *history = json_loads(succeeded(result).out, 0, NULL);
    assert_non_null(history);
    at_test_end(release, history);
    return history;
}

size_t count_jobs(const json_t *history)
{
    return json_array_size(json_object_get(history, "jobs"));
}

const json_t *job_in(const json_t *history, size_t index)
{
    return json_array_get(json_object_get(history, "jobs"), index);
}

const json_t *await_job(size_t index, const char *state)
{
    const json_t *job = NULL;
    EVENTUALLY((job = job_in(HISTORY("p"), index)) && !strcmp(text_field(job, "state"), state));
    return job;
}

const char *words_in(const json_t *object, const char *field)
{
    const json_t *list = json_object_get(object, field);
    assert_true(json_is_array(list));
    const char *words = "";
    for (size_t i = 0; i < json_array_size(list); i++)
        words = format("%s%s%s", words, i ? "," : "", json_string_value(json_array_get(list, i)));
    return words;
}

double time_in(const json_t *object, const char *field)
{
    assert_true(json_is_number(json_object_get(object, field)));
    return json_number_value(json_object_get(object, field));
}
