#include "daemon/store/slot_journal.h"

#include <fcntl.h>
#include <string.h>

#include "common/cleanup.h"

static off_t offset_of(uint32_t index)
{
    return (off_t)index * (off_t)sizeof(struct journal_entry);
}

struct journal_entry journal_read(int journal, uint32_t index)
{
    struct journal_entry entry;
    if (pread(journal, &entry, sizeof(entry), offset_of(index)) != sizeof(entry))
        return (struct journal_entry){0};
    entry.value[SB_VALUE_SIZE - 1] = '\0';
    if (memcmp(entry.boot_id, store.boot_id, BOOT_ID_SIZE) != 0) {
        entry.command = (struct identity){.pid = -1};
        entry.socket_inode = 0;
    }
    return entry;
}

uint32_t journal_length(int journal)
{
    struct stat status;
    off_t length = fstat(journal, &status) == 0 ? status.st_size / offset_of(1) : 0;
    return length < SB_MAX_SLOTS ? (uint32_t)length : SB_MAX_SLOTS;
}

uint32_t journal_slots_in_use(const char *name)
{
    SB_AUTO_CLOSE int journal =
        openat(store.pools, file_of(name, JOURNAL_SUFFIX).text, O_RDONLY | O_CLOEXEC);
    uint32_t count = journal_length(journal);
    while (count && !journal_read(journal, count - 1).made)
        count--;
    return count;
}

int journal_write(int journal, uint32_t index, const struct journal_entry *entry,
                  struct sb_error *error)
{
    struct journal_entry stamped = *entry;
    memcpy(stamped.boot_id, store.boot_id, BOOT_ID_SIZE);
    if (file_wrote(pwrite(journal, &stamped, sizeof(stamped), offset_of(index)), sizeof(stamped)))
        return 0;
    return sb_fail_errno(error, "cannot record a slot in %s", store.run_dir.path);
}
