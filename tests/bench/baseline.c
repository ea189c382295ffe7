/* SPDX-License-Identifier: MIT */
#include "baseline.h"

#include <dlfcn.h>
#include <err.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "child.h"
#include "comparison.h"
#include "os.h"

#define END_OF_COMPARISON SIZE_MAX

static struct command copy;
static bool is_copy;

static void transmit(int socket, const void *bytes, size_t size)
{
    if (send(socket, bytes, size, MSG_NOSIGNAL) != (ssize_t)size)
        err(EXIT_FAILURE, "writing between the benchmark and its baseline");
}

static void receive(int socket, void *bytes, size_t size)
{
    if (recv(socket, bytes, size, MSG_WAITALL) != (ssize_t)size)
        errx(EXIT_FAILURE, "the %s has stopped answering", is_copy ? "benchmark" : "baseline");
}

/* The file that this process has the library from, or NULL if it is linked statically. */
static const char *loaded_library(void)
{
    void *function = dlsym(RTLD_DEFAULT, "slotbag_borrow");
    Dl_info object;

    return function && dladdr(function, &object) ? object.dli_fname : NULL;
}

void baseline_start(const char *benchmark)
{
    const char *checkout = getenv("BASELINE");

    if (!checkout || !*checkout || !loaded_library())
        return;

    SB_AUTO_FREE char *root = realpath(checkout, NULL);
    SB_AUTO_FREE char *daemon = format("SLOTBAGD=%s/build/bin/slotbagd", root ? root : checkout);
    if (access(strchr(daemon, '=') + 1, X_OK) != 0)
        errx(EXIT_FAILURE, "BASELINE must name a checkout in which make has run, not %s", checkout);

    SB_AUTO_FREE char *libraries = format("LD_LIBRARY_PATH=%s/build/lib", root);
    SB_AUTO_FREE char *path = format("PATH=%s/build/bin:%s", root, getenv("PATH"));
    SB_AUTO_FREE char *program = find_built("bench-calls");
    if (!program)
        errx(EXIT_FAILURE, "BASELINE needs bench-calls, which make bench builds");
    copy = command_start(
        (const char *[]){"env", daemon, libraries, path, program, "-b", benchmark, NULL});
}

void baseline_finish(void)
{
    if (baseline_is_running())
        command_finish(&copy);
    copy.pid = 0;
}

bool baseline_is_running(void)
{
    return copy.pid != 0;
}

void baseline_begin_comparison(void)
{
    double none[MAX_FIGURES];

    if (baseline_is_running())
        receive(fileno(copy.output), none, sizeof(none));
}

void baseline_measure(size_t candidate, double figures[])
{
    transmit(fileno(copy.output), &candidate, sizeof(candidate));
    receive(fileno(copy.output), figures, MAX_FIGURES * sizeof(*figures));
}

void baseline_end_comparison(void)
{
    if (baseline_is_running())
        transmit(fileno(copy.output), &(size_t){END_OF_COMPARISON}, sizeof(size_t));
}

void baseline_become_copy(void)
{
    const char *wanted = getenv("LD_LIBRARY_PATH");
    const char *loaded = loaded_library();

    /* A build that was compared with itself would meet every "no slower" target. */
    if (!wanted || !loaded || strncmp(loaded, wanted, strlen(wanted)) != 0)
        errx(EXIT_FAILURE, "the baseline's library did not load");
    if (!freopen("/dev/null", "w", stdout))
        err(EXIT_FAILURE, "/dev/null");
    is_copy = true;
}

bool baseline_is_this_process(void)
{
    return is_copy;
}

bool baseline_next_candidate(const double figures[], size_t *candidate)
{
    transmit(STDIN_FILENO, figures, MAX_FIGURES * sizeof(*figures));
    receive(STDIN_FILENO, candidate, sizeof(*candidate));
    return *candidate != END_OF_COMPARISON;
}
