/*
 * What only the daemon writes, and its successor reads: a pool's record and its roll of members.
 * Neither is synced, since a crash of the host ends every member too.
 */
#ifndef SB_RECORD_H
#define SB_RECORD_H

#include "daemon/home.h"
#include "daemon/roll_entry.h"
#include "shm/settings.h"

/* NAME.pool, followed by the packed settings. Replaced whole, by rename. */
struct record {
    uint64_t magic;
    uint32_t format;
    uint32_t slot_count; /* words in the segment: the most slots that the pool has had */
    uint64_t pool_id;    /* new with each segment */
    uint32_t in_dev_shm;
    uint32_t paused;
    uint32_t uid;
    uint32_t gid;
    uint32_t has_lifecycle; /* once it has had one, since it may have unmade slots */
    uint32_t destroying;
    uint32_t ring_size; /* of each queue; fixed for the segment's life */
    uint32_t origin;    /* of its settings */
    char boot_id[BOOT_ID_SIZE];
};

int record_write(const char *name, const struct record *record, const struct sb_settings *settings,
                 struct sb_error *error);
int record_read(const char *name, struct record *record, struct sb_settings *settings,
                struct sb_error *error);
#define LEDGER_SUFFIX ".ledger"

/* Gives the descriptor of another of the pool's files, which is made if need be. */
int record_open_beside(const char *name, const char *suffix, struct sb_error *error);
/* A short write means a full disk, and does not set errno: this does. */
bool record_wrote(ssize_t written, size_t length);
/* Removes the roll and the ledger too. */
void record_remove(const char *name);
/* Stops at the first failure. */
int records_each(int (*visit)(const char *name, struct sb_error *error), struct sb_error *error);

_Static_assert(sizeof(struct record) == 96, "the record's format changed");

/* Gives the roll's descriptor. */
int roll_open(const char *name, struct sb_error *error);
bool roll_read(int roll, uint32_t member, struct roll_entry *entry);
int roll_write(int roll, uint32_t member, const struct roll_entry *entry, struct sb_error *error);

/* Gives a descriptor that holds the member's lock, to be passed to it. */
int roll_take_lock(const char *name, uint32_t member, struct sb_error *error);
bool roll_lock_is_held(int roll, uint32_t member);

#endif
