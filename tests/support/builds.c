#include "tests/support/builds.h"

#include <sys/stat.h>

char *new_tool(const char *name)
{
    const char *tools = getenv("TEST_BUILD_TOOLS");
    char *path = format("%s/bin/%s", tools ? tools : "/opt/slotbag-build-tools", name);
    if (access(path, X_OK) < 0)
        lacking(format("%s (scripts/install-build-tools)", path));
    return path;
}

char *project(const char *name, int recipes)
{
    char *directory = sandbox_path(name);
    assert_int_equal(mkdir(directory, 0700), 0);
    /* The shell stays, since ninja takes the end of a job's output for the end of the job. */
    const char *recipe = format("SLOTBAG_VALUE=%s mock-command; true", name);
    const char *targets = "";
    const char *edges = "";
    for (int i = 0; i < recipes; i++) {
        targets = format("%s t%d", targets, i);
        edges = format("%sbuild t%d: job\n", edges, i);
    }
    write_file(format("%s/Makefile", directory), format("all:%1$s\n%1$s:\n\t@%2$s\n"
                                                        "recursive:\n\t@$(MAKE) all\n"
                                                        "other:\n\t@$(OTHER)\n",
                                                        targets, recipe));
    write_file(format("%s/build.ninja", directory),
               format("rule job\n  command = %s\n%s", recipe, edges));
    return directory;
}

void recipes_await(struct recipes *recipes, size_t count)
{
    assert_true(count <= SB_LENGTH(recipes->running));
    while (recipes->count < count)
        recipes->running[recipes->count++] = mock_command_await();
}

size_t recipes_of(const struct recipes *recipes, const char *name)
{
    size_t count = 0;
    for (size_t i = 0; i < recipes->count; i++)
        count += !strcmp(recipes->running[i].value, name);
    return count;
}

void recipes_end_one(struct recipes *recipes, const char *name)
{
    assert_true(recipes_of(recipes, name) > 0);
    struct mock_command *found = recipes->running;
    while (strcmp(found->value, name) != 0)
        found++;
    mock_command_exit(*found, 0);
    memmove(found, found + 1,
            (size_t)(recipes->running + --recipes->count - found) * sizeof(*found));
}

struct result recipes_finish(struct recipes *recipes, struct program build, size_t most)
{
    for (;;) {
        EVENTUALLY(recipes->count || mock_command_has_started() || has_exited(build.pid));
        while (mock_command_has_started())
            recipes_await(recipes, recipes->count + 1);
        if (!recipes->count)
            return program_finish(build);
        assert_in_range(recipes->count, 1, most);
        recipes_end_one(recipes, format("%s", recipes->running[0].value));
    }
}

static void unset_tmpdir(void *unused)
{
    (void)unused;
    unsetenv("TMPDIR");
}

void create_cpu_pool(int slots)
{
    CREATE("cpu", format("slots=%d", slots));
    setenv("TMPDIR", sandbox_root(), true);
    at_test_end(unset_tmpdir, NULL);
    /* Those of a make that runs the suite. */
    unsetenv("MAKEFLAGS");
    unsetenv("MAKELEVEL");
}

size_t count_fifos(void)
{
    return count_paths(sandbox_path("slotbag-jobserver-*"));
}
