/* Job records in files: checking them, and keeping those of live jobs for the next daemon. */
#ifndef SB_STORE_JOB_FILE_H
#define SB_STORE_JOB_FILE_H

#include <stddef.h>

#include "common/job_record.h"

static inline uint32_t job_record_size(uint32_t command_length, uint32_t values_length)
{
    return ((uint32_t)sizeof(struct sb_job_record) + command_length + values_length + 7) & ~7u;
}

/* Comes after the last change, and before it is written. */
void job_record_seal(struct sb_job_record *job);

/* Copies the record at the start of these bytes, unless it is torn or damaged. Any thread may. */
bool job_record_parse(const char *bytes, size_t length, struct sb_job_record *room);

uint32_t job_boot(void);
/* Changes with the boot, and when the run directory is lost. Only the loop may ask. */
uint32_t job_run_dir(void);

/* NAME.jobs has a place for each member. A failure loses only what the next daemon would show. */
void job_file_write(uint32_t member, const struct sb_job_record *job);
/* The caller frees it. NULL unless it is of that member, in this boot. */
struct sb_job_record *job_file_read(const char *pool, uint32_t member, uint32_t incarnation);

#endif
