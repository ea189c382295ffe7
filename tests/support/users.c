#include "tests/support/users.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"

const struct user service = {61000, 61000, 0};
const struct user alice = {61001, 61001, 0};
const struct user bob = {61002, 61002, 0};

static void become_service(void)
{
    become_user(&service);
}

pid_t system_daemon(void)
{
    mkdir(SB_SYSTEM_DIR, 0755);
    assert_int_equal(chown(SB_SYSTEM_DIR, service.uid, service.gid), 0);
    return launch_daemon(become_service);
}

struct result slotbag_in(const char *directory, const struct user *user,
                         const char *const arguments[])
{
    setenv(SB_DIR_VARIABLE, directory, true);
    struct result result = slotbag_as(user, arguments);
    unsetenv(SB_DIR_VARIABLE);
    return result;
}

struct step_result try_pool(const struct user *user, const char *pool)
{
    struct child child = child_as(user);
    struct step_result report = child_do(child, step_open, (long)pool);
    if (report.rc == 0)
        report = child_do(child, step_borrow, 0);
    child_do(child, step_close, 0);
    return report;
}

void assert_gets(const struct user *user, const char *pool, const char *value)
{
    struct step_result report = try_pool(user, pool);
    EXPECT_SUCCESS(report);
    assert_string_equal(report.value, value);
}

struct child holder_as(const struct user *user, const char *pool)
{
    struct child child = child_as(user);
    EXPECT_STEP(child, step_open, pool);
    EXPECT_STEP(child, step_borrow, 0);
    return child;
}

pid_t alices_daemon(void)
{
    const char *status = succeeded(SLOTBAG_AS(&alice, "status", "--json")).out;
    json_t *json = json_loads(status, 0, NULL);
    json_int_t pid = json_integer_value(json_object_get(json_object_get(json, "daemon"), "pid"));
    json_decref(json);
    return (pid_t)pid;
}

/* How many of the files the child can open. */
static int step_count_openable(struct child_state *state, long paths)
{
    (void)state;
    const glob_t *found = (const glob_t *)paths;
    int opened = 0;
    for (size_t i = 0; i < found->gl_pathc; i++) {
        SB_AUTO_CLOSE int reading = open(found->gl_pathv[i], O_RDONLY | O_CLOEXEC);
        SB_AUTO_CLOSE int writing = open(found->gl_pathv[i], O_WRONLY | O_CLOEXEC);
        opened += reading >= 0 || writing >= 0;
    }
    return opened;
}

void assert_cannot_open(const struct user *user, const char *pattern)
{
    glob_t found = {0};
    assert_int_equal(glob(pattern, 0, NULL, &found), 0);
    int opened = child_do(child_as(user), step_count_openable, (long)&found).rc;
    globfree(&found);
    assert_int_equal(opened, 0);
}
