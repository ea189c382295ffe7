#include "tests/support/expect.h"

#include <dirent.h>
#include <string.h>

#include "tests/support/launch.h"

void expect_error(int rc, int code, const char *words, const char *file, int line)
{
    if (rc != code) {
        print_error("gave %d, not -%s; the last failure was: %s\n", rc, strerrorname_np(-code),
                    slotbag_errmsg());
        _fail(file, line);
    }
    assert_contains(slotbag_errmsg(), words, file, line);
}

struct report expect_success(struct report report, const char *file, int line)
{
    assert_step(report, file, line);
    return report;
}

void expect_log(const char *words, const char *file, int line)
{
    int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;
    while (!strstr(daemon_log(), words) && sb_now_ns() < give_up_ns)
        usleep(2000);
    assert_contains(daemon_log(), words, file, line);
}

void expect_holds(const char *pool, pid_t pid, size_t slots, const char *file, int line)
{
    json_t *holders = json_object_get(pool_json(pool), "holders");
    _assert_int_equal(json_array_size(holders), slots, file, line);
    for (size_t i = 0; i < slots; i++)
        _assert_int_equal((size_t)number_field(json_array_get(holders, i), "pid"), (size_t)pid,
                          file, line);
}

void expect_whole_after(struct actor last, const char *pool, size_t slots)
{
    EXPECT_STEP(last, step_return_all, 0);
    assert_whole(pool, slots);
}

long long number_field(const json_t *object, const char *field)
{
    json_t *number = json_object_get(object, field);
    if (!json_is_integer(number))
        fail_msg("there is no number \"%s\"", field);
    return json_integer_value(number);
}

const char *text_field(const json_t *object, const char *field)
{
    const char *text = json_string_value(json_object_get(object, field));
    if (!text)
        fail_msg("there is no text \"%s\"", field);
    return text ? text : "";
}

char *bag_path(const char *relative)
{
    return format("%s/%s", getenv("SLOTBAG_DIR"), relative);
}

char *names_in(const char *directory)
{
    struct dirent **entries = NULL;
    char *names = format("%s", "");
    for (int i = 0, count = scandir(directory, &entries, NULL, alphasort); i < count; i++) {
        const char *name = entries[i]->d_name;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
            names = format("%s%s\n", names, name);
        free(entries[i]);
    }
    free(entries);
    return names;
}

void expect_refused(struct result result, const char *words, const char *file, int line)
{
    if (result.status == 0) {
        print_error("it succeeded, with:\n%.400s%.400s\n", result.out, result.err);
        _fail(file, line);
    }
    assert_contains(result.err, words, file, line);
}
