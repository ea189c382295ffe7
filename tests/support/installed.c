#include "tests/support/installed.h"

#include <string.h>

char *script_output(const char *script)
{
    return succeeded(RUN("sh", "-ec", script)).out;
}

static void remove_tree(void *directory)
{
    RUN("rm", "-rf", directory);
}

const char *scratch_directory(void)
{
    char *directory = mkdtemp(format("/tmp/slotbag-install-XXXXXX"));
    assert_non_null(directory);
    at_test_end(remove_tree, directory);
    return directory;
}

void require_source_tree(void)
{
    if (access("client/lib/slotbag.h", F_OK) < 0)
        lacking("the source tree as its working directory");
}

void run_make(const char *goals)
{
    require_source_tree();
    const char *build = scratch_directory();
    SHELL("ln -s '%s' '%s' '%s' %s; env -i PATH=\"$PATH\" make -s -o all BUILD=%s %s", built("bin"),
          built("lib"), built("libexec"), build, build, goals);
}

const char *installed_prefix(void)
{
    const char *prefix = scratch_directory();
    run_make(format("install PREFIX=%s", prefix));
    return prefix;
}

const char *matching_compiler(void)
{
    const char *symbols = SHELL("nm -Du '%s'", built("lib/libslotbag.so"));
    return format("${CC:-cc}%s%s%s", strstr(symbols, "__asan") ? " -fsanitize=address" : "",
                  strstr(symbols, "__ubsan") ? " -fsanitize=undefined" : "",
                  strstr(symbols, "__tsan") ? " -fsanitize=thread" : "");
}
