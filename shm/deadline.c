#include "shm/deadline.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "shm/cell.h"
#include "shm/waker.h"

#define LONGEST_SLEEP_NS (200 * SB_MS)

/* Only a process's directory has the offsets, and the first thread's is empty once that exits. */
static int open_own_thread_as_process(void)
{
    char link[64] = "";
    if (readlink("/proc/thread-self", link, sizeof(link) - 1) < 0 || !strrchr(link, '/'))
        return -1;
    char path[sizeof(link) + sizeof("/proc")];
    snprintf(path, sizeof(path), "/proc%s", strrchr(link, '/'));
    return open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

static bool read_clock_offset(int64_t *offset_ns)
{
    SB_AUTO_CLOSE int self = open_own_thread_as_process();
    struct stat own;
    struct stat for_children;
    *offset_ns = 0;
    if (fstatat(self, "ns/time", &own, 0) < 0)
        return self >= 0 && errno == ENOENT; /* the kernel has no time namespaces */
    /* The file is about the children's namespace, which after unshare(2) is another. */
    if (fstatat(self, "ns/time_for_children", &for_children, 0) < 0 ||
        own.st_ino != for_children.st_ino)
        return false;
    SB_AUTO_CLOSE int file = openat(self, "timens_offsets", O_RDONLY | O_CLOEXEC);
    char text[128] = "";
    char *line =
        file >= 0 && read(file, text, sizeof(text) - 1) > 0 ? strstr(text, "boottime") : NULL;
    if (!line)
        return false;
    int64_t seconds = strtoll(line + strlen("boottime"), &line, 10);
    *offset_ns = seconds * SB_SECOND + strtoll(line, NULL, 10);
    return true;
}

bool sb_deadline_find_clock(struct sb_bag *bag)
{
    int64_t offset_ns = 0;
    bool is_known = read_clock_offset(&offset_ns);
    if (is_known)
        atomic_store(&bag->clock_offset_ns, offset_ns);
    return is_known;
}

/* By the system call, since the program's clock may be a fake. */
int64_t sb_deadline_now_ns(const struct sb_bag *bag)
{
    struct timespec now = {0};
    syscall(SYS_clock_gettime, CLOCK_BOOTTIME, &now);
    return now.tv_sec * SB_SECOND + now.tv_nsec - atomic_load(&bag->clock_offset_ns);
}

int64_t sb_deadline_sleep_ns(const struct sb_bag *bag, int64_t now)
{
    int64_t until_ns = now + LONGEST_SLEEP_NS;
    for (enum sb_deadline_stage stage = 0; stage < SB_DEADLINE_STAGES; stage++) {
        int64_t due_ns = sb_deadline_due_ns(bag, stage);
        until_ns = due_ns > now ? MIN(until_ns, due_ns) : until_ns;
    }
    return until_ns - now;
}

void sb_deadline_set(const struct sb_bag *bag, const int64_t stage_ns[SB_DEADLINE_STAGES])
{
    int64_t lent_until_ns = sb_deadline_due_ns(bag, SB_STOP_LENDING);
    struct sb_waker waker = sb_waker_begin(bag);
    sb_waker_announce(bag, &waker);
    /* From the last, so that a death halfway never leaves a slot lent that is about to be ended. */
    for (size_t stage = SB_DEADLINE_STAGES; stage-- > 0;)
        atomic_store(&sb_deadline(bag)->stage_ns[stage], stage_ns[stage]);
    /* (W): a waiter sees the new time in its scan, or was refused by the old and is woken. */
    if (sb_deadline_now_ns(bag) >= lent_until_ns)
        sb_cells_wake_all(bag);
    sb_waker_end(bag, waker);
}

bool sb_member_uses_slots(const struct sb_bag *bag, uint32_t member, uint32_t incarnation)
{
    bool has_marks = sb_rules(bag) & SB_RULES_REVOCABLE;
    for (uint32_t index = 0, end = sb_slot_high_water(bag); index < end; index++) {
        struct sb_word word = sb_read_word(bag, index);
        uint64_t mark = has_marks ? atomic_load(sb_token_mark_at(bag, index)) : 0;
        if (sb_word_is_in_use(word) && word.owner == member)
            return true;
        if (mark && sb_token_mark_member(mark) == member &&
            sb_token_mark_incarnation(mark) == incarnation)
            return true;
    }
    return false;
}
