#include "tests/support/props.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "common/run_dir.h"
#include "tests/support/expect.h"

#define SHARED_SIZE 65536

static void unmap_shared(void *memory)
{
    munmap(memory, SHARED_SIZE);
}

void *memory_for_actors(size_t size)
{
    assert_in_range(size, 1, SHARED_SIZE);
    void *memory =
        mmap(NULL, SHARED_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(memory, MAP_FAILED);
    at_test_end(unmap_shared, memory);
    return memory;
}

void supervise_daemon(void)
{
    write_file(bag_path(SB_SUPERVISED_FILE), "");
}

static void lock_whole(int fd, short type)
{
    struct flock whole = {.l_type = type, .l_whence = SEEK_SET};
    assert_int_equal(fcntl(fd, F_OFD_SETLK, &whole), 0);
}

int prolong_member_locks(const char *pool)
{
    int locks = open(bag_path(format("pools/%s.members", pool)), O_RDONLY | O_CLOEXEC);
    lock_whole(locks, F_RDLCK);
    return locks;
}

void release_member_locks(int locks)
{
    lock_whole(locks, F_UNLCK); /* actors may have inherited the descriptor */
    close(locks);
}

pthread_t thread_running(void *(*body)(void *), void *argument)
{
    pthread_t thread = 0;
    assert_int_equal(pthread_create(&thread, NULL, body, argument), 0);
    return thread;
}

void *thread_result(pthread_t thread)
{
    void *result = NULL;
    struct timespec until = {.tv_sec = time(NULL) + DEADLINE_MS / 1000};
    assert_int_equal(pthread_timedjoin_np(thread, &result, &until), 0);
    return result;
}

void *thread_idles(void *unused)
{
    while (pause() < 0) {
    }
    return unused;
}

int step_use_handle(struct role *role, long pool)
{
    role->pool = (struct slotbag *)pool;
    return 0;
}

int step_rename(struct role *role, long name)
{
    (void)role;
    return prctl(PR_SET_NAME, name) < 0 ? -errno : 0;
}

int step_fill(struct role *role, long byte)
{
    const struct slotbag_lease *lease = &role->leases[role->held - 1];
    memset(lease->data, (int)byte, lease->size);
    return 0;
}

int step_is_filled(struct role *role, long byte)
{
    const struct slotbag_lease *lease = &role->leases[role->held - 1];
    for (size_t at = 0; at < lease->size; at++)
        if (((const unsigned char *)lease->data)[at] != byte)
            return -EBADMSG;
    return lease->size ? 0 : -EBADMSG;
}

int step_add_threads(struct role *role, long count)
{
    (void)role;
    while (count--)
        thread_running(thread_idles, NULL);
    return 0;
}

int step_exit(struct role *role, long status)
{
    (void)role;
    _exit((int)status);
}
