/* The shell and C parts of docs/tutorial.md, with an installed copy. Python's suite has the rest.
 */
#include "tests/support/installed.h"

static void follow(const char *heading, const char *prefix)
{
    SHELL("PATH=%1$s/bin:$PATH PKG_CONFIG_PATH=%1$s/lib/pkgconfig LD_LIBRARY_PATH=%1$s/lib "
          "TUTORIAL_CC=\"%2$s\" tests/system/follow-tutorial '%3$s' %1$s",
          prefix, matching_compiler(), heading);
}

static void test_the_tutorial_prints_what_it_shows(void **state)
{
    (void)state;
    const char *prefix = installed_prefix();
    follow("From the shell", prefix);
    follow("From C", prefix);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_tutorial_prints_what_it_shows),
    };
    return RUN_ONCE(tests);
}
