/* The requests that are answered with a file: status, metrics and history. */
#ifndef SB_API_REPORTS_H
#define SB_API_REPORTS_H

#include "daemon/api/request.h"

int serve_report(struct request *request);

#endif
