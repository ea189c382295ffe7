/* A thread that vanishes with its slotbag_local connection leaves no descriptor behind. */
#include <signal.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "tests/support/expect.h"
#include "tests/support/servers.h"
#include "tests/support/threads.h"

static struct {
    _Atomic pid_t tid;
    int fd;
    ino_t inode;
} owner;

static ino_t inode_of(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

static void take_local(struct slotbag *pool)
{
    const struct slotbag_lease *lease = NULL;
    if (slotbag_local(pool, DEADLINE_MS, &lease) < 0)
        abort();
    owner.fd = lease->fd;
    owner.inode = inode_of(lease->fd);
    owner.tid = gettid();
}

static void *take_local_and_vanish(void *pool)
{
    take_local(pool);
    syscall(SYS_exit, 0);
    return NULL;
}

static int step_lose_a_thread(struct child_state *state, long unused)
{
    (void)unused;
    thread_running(take_local_and_vanish, state->pool);
    while (!owner.tid || tgkill(getpid(), owner.tid, 0) == 0)
        usleep(1000);
    return 0;
}

static int step_take_local(struct child_state *state, long unused)
{
    (void)unused;
    take_local(state->pool);
    return 0;
}

static int step_expect_open(struct child_state *state, long open)
{
    (void)state;
    return (inode_of(owner.fd) == owner.inode) == open ? 0 : -EBADF;
}

static struct child member_of_one_connection(const char *setting)
{
    struct server_address address = reserve_address(AF_INET);
    start_mock(&address, "", "");
    CREATE("p", "slots=1", address.setting, "connect_timeout=1m", setting);
    return child_start("p");
}

static void test_a_vanished_threads_descriptor_is_closed_by_the_next_borrow(void **state)
{
    (void)state;
    struct child child = member_of_one_connection(NULL);
    EXPECT_STEP(child, step_lose_a_thread, 0);
    EXPECT_STEP(child, step_borrow, DEADLINE_MS);
    EXPECT_STEP(child, step_expect_open, false);
}

static void test_a_living_threads_revoked_descriptor_stays_open(void **state)
{
    (void)state;
    struct child child = member_of_one_connection("abandon_after=300ms");
    EXPECT_STEP(child, step_take_local, 0);
    EXPECT_STEP(child, step_borrow, DEADLINE_MS);
    EXPECT_STEP(child, step_expect_open, true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_vanished_threads_descriptor_is_closed_by_the_next_borrow),
        TEST(test_a_living_threads_revoked_descriptor_stays_open),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
