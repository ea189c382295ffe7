/* Answers a history request, with the file that common/job_record.h describes. */
#ifndef SB_API_HISTORY_REPORT_H
#define SB_API_HISTORY_REPORT_H

#include "daemon/api/request.h"

/*
 * A reader gets a job's records if they could see its pool when it asked, and may see the pool that
 * has that name now. If none has, they get only their own jobs, unless they own the daemon.
 */
int serve_history(struct request *request);

#endif
