#include "tests/support/tracer.h"

#include <limits.h>
#include <signal.h>
#include <string.h>

#define IS_A_COPY "TEST_IN_A_COPY"

void continue_in_a_copy_of_the_build(void)
{
    static const char script[] =
        "copy=$(mktemp -d) && trap 'rm -rf \"$copy\"' EXIT && chmod 755 \"$copy\" &&"
        "build=${0%/tests/*} && mkdir \"$copy/tests\" && cp \"$0\" \"$copy/tests\" &&"
        "cp -a \"$build/bin\" \"$build/lib\" \"$build/libexec\" \"$copy\" &&" IS_A_COPY
        "=1 \"$copy/tests/${0##*/}\"";
    char self[PATH_MAX];
    if (getenv(IS_A_COPY))
        return;
    if (realpath("/proc/self/exe", self))
        execlp("sh", "sh", "-c", script, self, NULL);
    abort();
}

void tracer_await_daemons(struct program tracer, size_t count)
{
    EVENTUALLY(count_of(read_file(tracer.err_path), "those that join") >= count ||
               has_exited(tracer.pid));
    if (has_exited(tracer.pid))
        fail_msg("the trace ended: %s", read_file(tracer.err_path));
}

struct program tracer_start(const char *const arguments[])
{
    require_probes();
    struct program tracer = program_start(NULL, arguments);
    tracer_await_daemons(tracer, 1);
    return tracer;
}

void tracer_await_output(struct program tracer, const char *words)
{
    AWAIT_TEXT(tracer.out_path, words);
}

struct result tracer_stop(struct program tracer)
{
    assert_int_equal(kill(tracer.pid, SIGINT), 0);
    return succeeded(program_finish(tracer));
}

static void release(void *json)
{
    json_decref(json);
}

static json_t *new_array(void)
{
    json_t *array = json_array();
    at_test_end(release, array);
    return array;
}

json_t *events_in(const char *lines)
{
    json_t *events = new_array();
    for (const char *end = NULL; (end = strchr(lines, '\n')); lines = end + 1)
        if (json_array_append_new(events, json_loadb(lines, (size_t)(end - lines), 0, NULL)) < 0)
            fail_msg("this is not JSON: %.*s", (int)(end - lines), lines);
    return events;
}

json_t *events_of(json_t *events, const char *kind, pid_t pid)
{
    json_t *found = new_array();
    size_t i = 0;
    json_t *event = NULL;
    json_array_foreach (events, i, event)
        if (!strcmp(text_field(event, "event"), kind) &&
            (!pid || number_field(event, "pid") == pid))
            json_array_append(found, event);
    return found;
}

json_t *only_event(json_t *events, const char *kind, pid_t pid)
{
    json_t *found = events_of(events, kind, pid);
    if (json_array_size(found) != 1)
        fail_msg("%zu events '%s' of process %d in %.900s", json_array_size(found), kind, pid,
                 json_dumps(events, JSON_COMPACT));
    return json_array_get(found, 0);
}

void expect_wait(const json_t *wait, const char *outcome, pid_t behind, struct bounds took)
{
    assert_string_equal(text_field(wait, "outcome"), outcome);
    const json_t *holder = json_object_get(wait, "behind");
    assert_int_equal(json_is_null(holder) ? 0 : number_field(holder, "pid"), behind);
    assert_in_range(number_field(wait, "waited_ns"), took.least_ns, took.most_ns);
}

struct bounds time_out(struct child child, int timeout_ms)
{
    int64_t asked_ns = sb_now_ns();
    assert_int_equal(child_do(child, step_borrow, timeout_ms).rc, -ETIMEDOUT);
    return (struct bounds){timeout_ms * SB_MS, sb_now_ns() - asked_ns};
}

json_t *stop_for_events(struct program tracer)
{
    return events_in(tracer_stop(tracer).out);
}
