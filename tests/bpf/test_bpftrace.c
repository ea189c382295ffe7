/* The manual's bpftrace example works. Run it from the top of the source tree. */

#include "tests/support/tracer.h"

static void test_the_documented_bpftrace_example_works(void **state)
{
    (void)state;
    static const char opening[] = "bpftrace -e 'usdt:/usr/local/lib/libslotbag.so";
    CREATE("p", "slots=1");
    require_probes();
    if (RUN("bpftrace", "--version").status != 0)
        lacking("bpftrace");
    const char *page = read_file("docs/tracing.md");
    ASSERT_CONTAINS(page, opening);
    const char *rest = strstr(page, opening) + strlen(opening);
    struct program bpftrace =
        START("bpftrace", "-B", "none", "-e",
              format("usdt:%s%.*s", built("lib/libslotbag.so"), (int)strcspn(rest, "'"), rest));

    holder("p", 1);
    struct child hasty = named(child_start("p"), "hasty");
    const char *line = format("hasty (%d) gave up on p after ", hasty.pid);
    EVENTUALLY((time_out(hasty, 20), strstr(read_file(bpftrace.out_path), line)) ||
               has_exited(bpftrace.pid));
    const char *out = read_file(bpftrace.out_path);
    if (!has_exited(bpftrace.pid))
        kill_process(bpftrace.pid); /* it does not always exit on a signal that it can catch */
    ASSERT_CONTAINS(out, line);
    assert_true(strtol(strstr(out, line) + strlen(line), NULL, 10) >= 20);
}

int main(void)
{
    continue_in_a_copy_of_the_build();
    const struct CMUnitTest tests[] = {
        TEST(test_the_documented_bpftrace_example_works),
    };
    return RUN_ONCE(tests);
}
