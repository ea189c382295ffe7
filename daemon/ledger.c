#include "daemon/ledger.h"

#include <fcntl.h>
#include <string.h>

#include "shm/cleanup.h"

int ledger_open(const char *name, struct sb_error *error)
{
    return record_open_beside(name, LEDGER_SUFFIX, error);
}

static off_t place_of(uint32_t index)
{
    return (off_t)index * (off_t)sizeof(struct ledger_entry);
}

struct ledger_entry ledger_read(int ledger, uint32_t index)
{
    struct ledger_entry entry;
    if (pread(ledger, &entry, sizeof(entry), place_of(index)) != sizeof(entry))
        return (struct ledger_entry){0};
    entry.value[SB_VALUE_SIZE - 1] = '\0';
    if (memcmp(entry.boot_id, home.boot_id, BOOT_ID_SIZE) != 0) {
        entry.command = (struct identity){.pid = -1};
        entry.socket_inode = 0;
    }
    return entry;
}

uint32_t ledger_length(int ledger)
{
    struct stat status;
    off_t length = fstat(ledger, &status) == 0 ? status.st_size / place_of(1) : 0;
    return length < SB_MAX_SLOTS ? (uint32_t)length : SB_MAX_SLOTS;
}

uint32_t ledger_slots_in_use(const char *name)
{
    SB_AUTO_CLOSE int ledger =
        openat(home.pools, file_of(name, LEDGER_SUFFIX).text, O_RDONLY | O_CLOEXEC);
    uint32_t count = ledger_length(ledger);
    while (count && !ledger_read(ledger, count - 1).made)
        count--;
    return count;
}

int ledger_write(int ledger, uint32_t index, const struct ledger_entry *entry,
                 struct sb_error *error)
{
    struct ledger_entry stamped = *entry;
    memcpy(stamped.boot_id, home.boot_id, BOOT_ID_SIZE);
    if (file_wrote(pwrite(ledger, &stamped, sizeof(stamped), place_of(index)), sizeof(stamped)))
        return 0;
    return sb_fail_errno(error, "cannot record a slot in %s", home.place.path);
}
