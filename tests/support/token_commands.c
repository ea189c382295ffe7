#include "tests/support/token_commands.h"

#include <sys/stat.h>

int token_commands_enter(void **state)
{
    return sandbox_enter(state) || setenv("WORK", sandbox_root(), true) ||
           mkdir(sandbox_path("made"), 0700);
}

void create_flag(const char *name)
{
    write_file(sandbox_path(name), "");
}

void remove_flag(const char *name)
{
    assert_int_equal(unlink(sandbox_path(name)), 0);
}

size_t runs_of(const char *command)
{
    return count_of(read_file(sandbox_path(format("%s.runs", command))), "\n");
}

pid_t first_run_of(const char *command)
{
    EVENTUALLY(runs_of(command));
    return (pid_t)strtol(read_file(sandbox_path(format("%s.runs", command))), NULL, 10);
}

size_t tokens_in_existence(void)
{
    return count_paths(sandbox_path("made/*"));
}

bool exists(const char *path)
{
    return access(path, F_OK) == 0;
}

char *leave_in(const char *directory, const char *name)
{
    char *path = format("%s/%s", directory, name);
    write_file(path, "");
    return path;
}

char *use_once(struct slotbag *pool)
{
    struct slotbag_lease lease = borrowed(pool);
    char *value = format("%s", lease.value);
    ASSERT_OK(slotbag_return(pool, &lease));
    return value;
}

void assert_destroys_all(void)
{
    succeeded(SLOTBAG("destroy", "p", "--force"));
    assert_int_equal(tokens_in_existence(), 0);
    assert_int_equal(json_array_size(json_object_get(status_json(), "pools")), 0);
}
