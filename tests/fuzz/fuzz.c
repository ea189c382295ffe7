#include "tests/fuzz/fuzz.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"

/* Standard error has the daemon's log, and is thrown away. */
void fuzz_fail(const char *what, const char *file, int line)
{
    printf("%s:%d: not true: %s\n", file, line, what);
    fflush(stdout);
    abort();
}

bool fuzz_is_explained(const struct sb_error *error)
{
    size_t length = strnlen(error->text, sizeof(error->text));
    for (size_t i = 0; i < length; i++)
        if ((unsigned char)error->text[i] < ' ' || error->text[i] == '\x7f')
            return false;
    return length > 0 && length < sizeof(error->text);
}

void fuzz_seed(const void *data, size_t size)
{
    static unsigned serial;
    const char *directory = getenv("FUZZ_SEEDS");
    if (!directory)
        return;
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/seed-%u", directory, serial++);
    SB_AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    REQUIRE(write(fd, data, size) == (ssize_t)size);
}
