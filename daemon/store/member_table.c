#include "daemon/store/member_table.h"

#include <fcntl.h>
#include <stdio.h>

#include "common/cleanup.h"
#include "daemon/store/record.h"

static off_t offset_of(uint32_t member)
{
    return (off_t)member * (off_t)sizeof(struct member_entry);
}

bool member_table_read(int member_table, uint32_t member, struct member_entry *entry)
{
    return pread(member_table, entry, sizeof(*entry), offset_of(member)) == sizeof(*entry);
}

int member_table_write(int member_table, uint32_t member, const struct member_entry *entry,
                       struct sb_error *error)
{
    if (file_wrote(pwrite(member_table, entry, sizeof(*entry), offset_of(member)), sizeof(*entry)))
        return 0;
    return sb_fail_errno(error, "cannot write the pool's list of processes in %s",
                         store.run_dir.path);
}

static struct flock lock_of(uint32_t member, short type)
{
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = member, .l_len = 1};
}

/* A read lock, so that the descriptor gives the member no way to write the table. */
int member_table_take_lock(int member_table, const char *name, uint32_t member,
                           struct sb_error *error)
{
    struct file_name file = file_of(name, MEMBER_TABLE_SUFFIX);
    SB_AUTO_CLOSE int fd = file_reopen(member_table, store.pools, file.text, O_RDONLY);
    struct flock lock = lock_of(member, F_RDLCK);
    if (fd < 0 || fcntl(fd, F_OFD_SETLK, &lock) < 0)
        return sb_fail_errno(error, "cannot lock this process's entry in pool '%s'", name);
    return sb_take_fd(&fd);
}

static bool is_blocked(int member_table, struct flock lock)
{
    return fcntl(member_table, F_OFD_GETLK, &lock) < 0 || lock.l_type != F_UNLCK;
}

bool member_table_lock_is_held(int member_table, uint32_t member)
{
    return is_blocked(member_table, lock_of(member, F_WRLCK));
}

bool member_table_has_locks(int member_table)
{
    return is_blocked(member_table, (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET});
}
