#include "daemon/pool/orphans.h"

#include <fcntl.h>
#include <stdio.h>

#include "common/cleanup.h"
#include "daemon/pool/member.h"

void orphans_tell(const struct pool *pool)
{
    char name[64];
    snprintf(name, sizeof(name), SB_SURVIVORS_FORMAT, pool->record.pool_id);
    if (!pool->member_count) {
        unlinkat(store.pools, name, 0);
        return;
    }
    bool alive[SB_MAX_MEMBERS];
    for (uint32_t index = 0; index < SB_MAX_MEMBERS; index++)
        alive[index] = member_at(pool, index);
    SB_AUTO_CLOSE int fd = openat(store.pools, name, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    /* Readable by all, but only a member knows the name. If this fails the next sweep tries again.
     */
    if (fd >= 0 && write(fd, alive, sizeof(alive)) != sizeof(alive))
        unlinkat(store.pools, name, 0);
}
