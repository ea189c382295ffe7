/*
 * The history of jobs on disk: the directory `history`, beside the backup if there is one.
 *
 *   POOL.UID.0      the records (common/job_record.h) of that user's jobs in that pool, appended
 *   POOL.UID.TIME   an earlier such file, which was full at that time
 *   .alive.HASH     empty; last changed when that run directory was last known to have jobs
 *
 * Nothing is rewritten, and a reader skips what is torn. history_trim.h bounds the whole. The files
 * are not synced, so a power cut loses what the kernel had yet to write.
 */
#ifndef SB_STORE_HISTORY_H
#define SB_STORE_HISTORY_H

#include <stdio.h>

#include "common/job_record.h"

/* What cannot be written now is kept, up to a limit, and tried again. */
void history_append(const struct sb_job_record *job);
/* Those that are kept so: the first if `job` is NULL, else the next. */
const struct sb_job_record *history_next_unwritten(const struct sb_job_record *job);
/* Why jobs are, or may soon be, missing from it; or "". */
struct sb_error history_trouble(void);

/* Notes that the present jobs are still there, for whoever finds no record of their ends. */
void history_note_alive(void);
/* When that was last done for a job_run_dir(), or 0. Any thread may ask. */
int64_t history_last_alive_ns(int directory, uint32_t run_dir);

/* The directory, or a negative errno: -ENOENT if no job was ever recorded. */
int history_open(void);

/* Between these no file is renamed, so that a reader finds every record. */
void history_begin_reading(void);
void history_end_reading(void);

/* Visits a pool's records, or with "" all. It may block, and may run in any thread. */
int history_read(int directory, const char *pool,
                 void (*visit)(struct sb_job_record *job, void *context), void *context);

#endif
