/* Builds under `run --jobserver`, in the pool "cpu". Each recipe is a mock-command. */
#ifndef TEST_BUILDS_H
#define TEST_BUILDS_H

#include "tests/support/mock_command.h"

#define START_BUILD(...) START_RUN("cpu", "--jobserver", __VA_ARGS__)
#define AWAIT_HELD(slots) EVENTUALLY(pool_number("cpu", "held") == (slots))

/* A program from scripts/install-build-tools. Skips the test if that has not been run. */
char *new_tool(const char *name);

/* Makes a directory for make and ninja, with this many recipes that have SLOTBAG_VALUE=name. */
char *project(const char *name, int recipes);

/* The recipes that are running, of all builds. */
struct recipes {
    struct mock_command running[32];
    size_t count;
};

/* Until this many run. */
void recipes_await(struct recipes *recipes, size_t count);
size_t recipes_of(const struct recipes *recipes, const char *name);
/* Ends that project's oldest. */
void recipes_end_one(struct recipes *recipes, const char *name);
/* Ends them one by one until the build exits, and fails if more than `most` ever run. */
struct result recipes_finish(struct recipes *recipes, struct program build, size_t most);

/* Makes the pool, and keeps the builds' FIFOs in the sandbox. */
void create_cpu_pool(int slots);
size_t count_fifos(void);

#endif
