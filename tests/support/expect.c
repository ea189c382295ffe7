#include "tests/support/expect.h"

#include <string.h>

void expect_error(int rc, int code, const char *words, const char *file, int line)
{
    if (rc != code) {
        print_error("gave %d, not -%s; the last failure was: %s\n", rc, strerrorname_np(-code),
                    slotbag_errmsg());
        _fail(file, line);
    }
    assert_contains(slotbag_errmsg(), words, file, line);
}

struct step_result expect_success(struct step_result result, const char *file, int line)
{
    if (result.rc < 0) {
        print_error("a child got %d: %s\n", result.rc, result.errmsg);
        _fail(file, line);
    }
    return result;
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

void expect_whole_after(struct child last, const char *pool, size_t slots)
{
    EXPECT_STEP(last, step_return_all, 0);
    assert_whole(pool, slots);
}

void expect_refused(struct result result, const char *words, const char *file, int line)
{
    if (result.status == 0) {
        print_error("it succeeded, with:\n%.400s%.400s\n", result.out, result.err);
        _fail(file, line);
    }
    assert_contains(result.err, words, file, line);
}

void expect_timeout_for(struct slotbag *pool, const char *cause)
{
    int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;
    struct slotbag_lease lease;
    do
        assert_int_equal(slotbag_borrow(pool, 10, &lease), -ETIMEDOUT);
    while (!strstr(slotbag_errmsg(), cause) && sb_now_ns() < give_up_ns);
    ASSERT_CONTAINS(slotbag_errmsg(), cause);
}

void assert_reclaims(const char *pool)
{
    struct child victim = holder(pool, 1);
    struct child next = waiter(pool, 1);
    kill_process(victim.pid);
    struct step_result served = EXPECT_DONE(next);
    assert_true(served.flags & SLOTBAG_OWNER_DIED);
    EXPECT_STEP(next, step_return, 0);
    child_do(next, step_close, 0);
}

void expect_failure(struct result result, int status, const char *words)
{
    ASSERT_CONTAINS(result.err, words);
    assert_int_equal(result.status, status);
    assert_string_equal(result.out, "");
    assert_int_equal(count_of(result.err, "\n"), 1);
}
