/* What the Makefile asks of a system. Run it from the top of the source tree. */
#include "tests/support/expect.h"
#include "tests/support/installed.h"

#define USES_LIBURING "obj/daemon/os/poller.o"
#define USES_LIBBPF "obj/bpf/refusal.o"
#define USES_NEITHER "obj/client/lib/thread.o"

/* On a system that has these versions; NULL for none. The compilers are stood in for. */
static struct result make_with(const char *liburing, const char *libbpf, const char *target)
{
    require_source_tree();
    const char *scratch = scratch_directory();
    const char *libraries[][2] = {{"liburing", liburing}, {"libbpf", libbpf}};
    for (size_t i = 0; i < SB_LENGTH(libraries); i++)
        if (libraries[i][1])
            write_file(format("%s/%s.pc", scratch, libraries[i][0]),
                       format("Name: x\nDescription: x\nVersion: %s\n", libraries[i][1]));
    return RUN("env", "-i", format("PATH=%s", getenv("PATH")),
               format("PKG_CONFIG_LIBDIR=%s", scratch), "make", "-s", "CC=true", "CLANG=true",
               "BPFTOOL=true", format("BUILD=%s", scratch), format("%s/%s", scratch, target));
}

static void test_an_old_library_is_refused_in_words(void **state)
{
    (void)state;
    EXPECT_REFUSED(make_with("2.2", "1.1.0", USES_LIBURING),
                   "slotbag needs liburing 2.3 or later, and this system has 2.2");
    EXPECT_REFUSED(make_with("2.3", "0.5.0", USES_LIBBPF),
                   "slotbag needs libbpf 1.1 or later, and this system has 0.5.0");
    EXPECT_REFUSED(make_with("2.3", "1.0.1", "bpf/exit.bpf.o"), "needs libbpf 1.1 or later");
}

static void test_a_missing_library_is_named(void **state)
{
    (void)state;
    EXPECT_REFUSED(make_with(NULL, "1.1.0", USES_LIBURING),
                   "needs liburing 2.3 or later, and this system has none");
}

static void test_the_oldest_and_later_versions_are_accepted(void **state)
{
    (void)state;
    succeeded(make_with("2.3", "1.1.0", USES_LIBURING));
    succeeded(make_with("2.14", "1.1.0", USES_LIBURING));
    succeeded(make_with("2.3", "1.1.0", USES_LIBBPF));
}

static void test_the_library_needs_neither(void **state)
{
    (void)state;
    succeeded(make_with(NULL, NULL, USES_NEITHER));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_an_old_library_is_refused_in_words),
        TEST(test_a_missing_library_is_named),
        TEST(test_the_oldest_and_later_versions_are_accepted),
        TEST(test_the_library_needs_neither),
    };
    return RUN_ONCE(tests);
}
