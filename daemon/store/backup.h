/*
 * A second copy of each record, and of each journal of made tokens, where a reboot leaves it.
 *
 * The daemon works from its own directory, and reads the backup only when it starts. So one that
 * can have none, as in a container with nothing else to write to, works all the same.
 */
#ifndef SB_STORE_BACKUP_H
#define SB_STORE_BACKUP_H

#include "daemon/store/slot_journal.h"

/* Opens it, and restores what the directory lacks, or has only from before a reboot. */
void backup_open(void);
void backup_close(void);

/* Whether this daemon keeps one. */
bool backup_is_open(void);
/* Why the pools would not last through a reboot, or NULL. */
const char *backup_trouble(void);

/* Failures are logged, and made up for by backup_mend(). */
void backup_record(const char *pool);
void backup_token(const char *pool, uint32_t index, const struct journal_entry *entry);
void backup_remove(const char *pool);

/* Opens it again if it was removed. True if every pool has to be copied to it again. */
bool backup_mend(void);
/* With `always` false, only the files that the backup lacks. */
void backup_pool(const char *pool, bool has_tokens, bool always);

#endif
