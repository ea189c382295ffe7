/* `slotbag trace` finds members in new files and in containers, and traces no other daemon. */
#include <dlfcn.h>
#include <sys/stat.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/tracer.h"

#define LONGEST_HOLD_NS (250 * SB_MS) /* of a joining process, by the daemon */

static const char *copy_of(const char *relative)
{
    static unsigned serial;
    const char *path = format("%s/tests/copy-%u", built("."), ++serial);
    succeeded(RUN("cp", built(relative), path));
    return path;
}

/* As an interpreter loads an extension: a file of its own, with the library inside. */
static int step_wait_through_a_plugin(struct child_state *state, long unused)
{
    (void)unused;
    const char *path = copy_of("lib/libslotbag.so");
    void *plugin = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    assert_non_null(plugin);
    assert_int_equal(unlink(path), 0); /* as by an upgrade */
    typeof(slotbag_open) *open_it = dlsym(plugin, "slotbag_open");
    typeof(slotbag_borrow) *borrow = dlsym(plugin, "slotbag_borrow");
    int64_t asked_ns = sb_now_ns();
    assert_int_equal(open_it("p", NULL, &state->pool), 0);
    bool was_held_to_the_end = sb_now_ns() - asked_ns < LONGEST_HOLD_NS;
    assert_int_equal(borrow(state->pool, 1, state->leases), -ETIMEDOUT);
    return was_held_to_the_end;
}

/* On a host so busy that the daemon gave up on the tracer, it tries again. */
static void test_a_new_file_is_attached_to_before_its_first_wait(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child slow = holder("p", 1);
    struct program tracer = TRACE("--json");
    struct child late = child_start(NULL);
    EVENTUALLY(child_do(late, step_wait_through_a_plugin, 0).rc == true ||
               (sleep(6), late = child_start(NULL), false));
    expect_wait(only_event(stop_for_events(tracer), "wait", late.pid), "timed out", slow.pid,
                (struct bounds){SB_MS, INT64_MAX});
}

/* The command line has the library linked into it, and the container has a copy of its own. */
static struct program start_container(const char *script)
{
    const char *inside = sandbox_path("inside");
    mkdir(inside, 0755);
    return START("unshare", "-m", "-p", "-f", "--mount-proc", "sh", "-c",
                 format("mount -t tmpfs tmpfs %s && cd %s && cp %s %s . && %s", inside, inside,
                        built("bin/slotbag"), built("bin/slotbagd"), script));
}

static pid_t first_pid_among(const char *pool, const char *list)
{
    EVENTUALLY(json_array_size(json_object_get(pool_json(pool), list)) > 0);
    return (pid_t)number_field(json_array_get(json_object_get(pool_json(pool), list), 0), "pid");
}

static void test_a_static_member_is_found_in_its_container(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child slow = holder("p", 1);
    require_probes();
    struct program container = start_container("./slotbag run p -- true; exit $?");
    pid_t job = first_pid_among("p", "waiters");
    int64_t in_line_ns = sb_now_ns();
    struct program tracer = TRACE("--json");
    struct bounds took = {sb_now_ns() - in_line_ns, INT64_MAX};
    EXPECT_STEP(slow, step_return, 0);
    succeeded(program_finish(container));

    json_t *wait = only_event(stop_for_events(tracer), "wait", job);
    expect_wait(wait, "served", slow.pid, took);
    assert_string_equal(text_field(wait, "comm"), "true");
}

static void test_a_daemon_is_followed_into_a_container_and_no_other_is_traced(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    pid_t first_daemon = daemon_pid();
    struct program tracer = TRACE("--json");

    const char *own = format("%s", getenv("SLOTBAG_DIR"));
    setenv("SLOTBAG_DIR", sandbox_path("other"), true);
    CREATE("p", "slots=1");
    holder("p", 1);
    time_out(child_start("p"), 1);
    setenv("SLOTBAG_DIR", own, true);

    supervise_daemon();
    kill_process(first_daemon);
    start_container("{ ./slotbagd & ./slotbag run p -- sleep 600 & "
                    "until [ -e ../go ]; do sleep 0.02; done; ./slotbag run p -- true; }");
    tracer_await_daemons(tracer, 2);
    first_pid_among("p", "holders");
    write_file(sandbox_path("go"), "");
    tracer_await_output(tracer, "\"waiting\"");
    pid_t slow = first_pid_among("p", "holders");
    pid_t job = first_pid_among("p", "waiters");

    json_t *wait = only_event(stop_for_events(tracer), "wait", 0);
    assert_int_equal(number_field(wait, "pid"), job);
    expect_wait(wait, "still waiting", slow, (struct bounds){SB_SECOND, INT64_MAX});
}

int main(void)
{
    continue_in_a_copy_of_the_build();
    const struct CMUnitTest tests[] = {
        TEST(test_a_new_file_is_attached_to_before_its_first_wait),
        TEST(test_a_static_member_is_found_in_its_container),
        TEST(test_a_daemon_is_followed_into_a_container_and_no_other_is_traced),
    };
    return RUN_ONCE(tests);
}
