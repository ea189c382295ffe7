/*
 * Handing a lease to one other process. The holder exports it, which gives a ticket: the word's
 * index and generation. Whoever imports the ticket first has the lease.
 *
 *   HELD --export--> HELD with SB_EXPORTED --its member goes--> ORPHANED --expiry--> EXPIRED
 *                       |                                          |
 *                       +---------------- import ------------------+--> HELD by the importer
 *
 * Each step is one CAS, so the slot always has one owner. The export raises the generation, so the
 * old lease is stale. The import or the expiry raises it again, so the importer's lease has an age
 * of its own. A ticket outlives its exporter because a worker often exits as soon as it has written
 * its result.
 */
#ifndef SB_SHM_EXPORT_H
#define SB_SHM_EXPORT_H

#include "shm/slot.h"

/* Gives the ticket's generation, or 0 if the lease had ended. */
uint64_t sb_export(const struct sb_bag *bag, uint32_t index, uint64_t granted);
bool sb_import(const struct sb_bag *bag, uint32_t index, uint64_t generation, uint32_t member,
               struct sb_grant *grant);
/* For an import that gave no lease. The ticket is good again. */
void sb_import_undo(const struct sb_bag *bag, struct sb_grant grant);

/* Neither does anything if the ticket has been imported. */
void sb_export_orphan(const struct sb_bag *bag, uint32_t index, uint64_t exported);
void sb_export_expire(const struct sb_bag *bag, uint32_t index);

#endif
