/* Two copies of the library in one process: a program's, and that of a plugin which it unloads. */
#include "tests/support/biases.h"
#include "tests/support/expect.h"
#include "tests/support/installed.h"

/* A thread that mistook the other's seat for its own would take the slot with no revocation. */
static void assert_threads_keep_apart(const char *link_flags, const char *pass)
{
    require_source_tree();
    const char *scratch = scratch_directory();
    const char *compile = format("%s -O2 -Iclient/lib", matching_compiler());
    SHELL("%s -fPIC -shared tests/system/plugins/plugin.c %s %s -o %s/plugin.so", compile,
          built("lib/libslotbag.a"), link_flags, scratch);
    SHELL("%s tests/system/plugins/host.c -L%s -lslotbag -pthread -ldl -o %s/host", compile,
          built("lib"), scratch);
    CREATE("p", "slots=1");
    CREATE("own", "slots=1");
    force_bias();
    SHELL("ASAN_OPTIONS=detect_odr_violation=0:detect_leaks=0 LD_LIBRARY_PATH=%s %s/host "
          "%s/plugin.so %s",
          built("lib"), scratch, scratch, pass);
    assert_int_equal(pool_number("p", "revocations"), 1);
    assert_whole("p", 1);
}

static void test_a_plugin_that_shares_only_the_librarys_variables(void **state)
{
    (void)state;
    assert_threads_keep_apart("-Wl,-Bsymbolic-functions", "");
}

static void test_a_handle_passed_to_a_hidden_copy(void **state)
{
    (void)state;
    assert_threads_keep_apart("-Wl,--exclude-libs,ALL", "pass");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_plugin_that_shares_only_the_librarys_variables),
        TEST(test_a_handle_passed_to_a_hidden_copy),
    };
    return RUN_ONCE(tests);
}
