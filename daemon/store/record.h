/*
 * What only the daemon writes, and its successor reads: a pool's record and its member table.
 * Neither is synced, since a crash of the host ends every member too; backup.h has what lasts.
 */
#ifndef SB_STORE_RECORD_H
#define SB_STORE_RECORD_H

#include "common/settings.h"
#include "daemon/os/cluster_message.h"
#include "daemon/os/files.h"
#include "daemon/os/process.h"
#include "daemon/store/drains.h"
#include "daemon/store/environments.h"
#include "daemon/store/old_commands.h"
#include "daemon/store/store.h"

#define RECORD_MAGIC UINT64_C(0x64726f6365726273) /* "sbrecord" */
#define RECORD_FORMAT 2u

enum destruction {
    NOT_DESTROYING,
    DESTROYING,
    DESTROYING_BY_FORCE, /* tokens that cannot be destroyed are given up */
};

/*
 * NAME.pool has the first RECORD_HEAD_SIZE bytes of this, and then the drains, the old commands,
 * the environments and the packed settings. It is replaced whole, by rename.
 */
struct record {
    uint64_t magic;
    uint32_t format;
    uint32_t slot_count; /* words in the segment: the most slots that the pool has had */
    uint64_t pool_id;    /* new with each segment */
    uint32_t dev_shm_id; /* the daemon's parent_id if the segment is in /dev/shm, else 0 */
    uint32_t paused;
    uint32_t uid;
    uint32_t gid;
    uint32_t has_lifecycle; /* once it has had one, since it may have unmade slots */
    uint32_t destroying;    /* an enum destruction */
    uint32_t ring_size;     /* of each queue; fixed while the segment exists */
    uint32_t origin;        /* of its settings */
    char boot_id[BOOT_ID_SIZE];
    uint32_t guard_id; /* new whenever the daemon may have members that it does not know of */
    uint32_t environment_lengths[COMMAND_COUNT];
    uint16_t awaits_member;  /* a temporary pool that is kept until it has had one */
    uint16_t login_works;    /* the server has accepted the password that its settings have */
    uint32_t wanted_slots;   /* the most that its members wanted, when that last changed */
    int64_t refreshed_ns;    /* what was made before this is to be replaced; or 0 */
    uint32_t create_version; /* see old_commands.h */
    uint32_t drain_count;    /* this and the next are set as it is written */
    uint64_t old_commands_length;

    /* In a cluster; else 0. */
    uint64_t host_id;
    uint64_t host_fingerprint;   /* of the machine that chose that id; see host.h */
    int64_t definition_revision; /* of the settings, the pause and the drains */
    struct cluster_identity cluster_identity;
    uint64_t shared_origin; /* the digest of the shared settings in its configuration */

    /* A pool's own record owns these, and a copy of it only borrows them. */
    struct drains drains;
    struct old_commands old_commands;
};

#define RECORD_HEAD_SIZE offsetof(struct record, drains)

/* Overwrites `own`, and frees what that owned unless `record` has it too. */
void record_replace(struct record *own, const struct record *record);

int record_write(const char *name, const struct record *record, const struct sb_settings *settings,
                 const struct environments *environments, struct sb_error *error);
int record_read(const char *name, struct record *record, struct sb_settings *settings,
                struct environments *environments, struct sb_error *error);
/* False unless the directory has such a record, in today's format. */
bool record_read_head(int directory, const char *name, struct record *record);
bool record_is_of_this_boot(const struct record *record);

#define MEMBER_TABLE_SUFFIX ".members"
#define JOURNAL_SUFFIX ".ledger"
#define AGES_SUFFIX ".ages"
#define CLAIMS_SUFFIX ".claims"
#define JOBS_SUFFIX ".jobs"

/* Gives the descriptor of another of the pool's files, which is made if need be. */
int record_open_beside(const char *name, const char *suffix, struct sb_error *error);
/* Removes those too. */
void record_remove(const char *name);

_Static_assert(RECORD_HEAD_SIZE == 200, "the record's format changed");

#endif
