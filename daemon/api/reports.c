#include "daemon/api/reports.h"

#include "common/cleanup.h"
#include "daemon/api/metrics.h"
#include "daemon/os/probes.h"

int serve_report(struct request *request)
{
    if (probes.are_loading)
        return REFUSE(request, SB_TRY_AGAIN, "the daemon is still loading its probes");
    int rc = 0;
    struct pool *only = *request->head.name ? request_find_pool(request, MAY_SEE, &rc) : NULL;
    if (rc < 0)
        return rc;
    SB_AUTO_CLOSE int report = status_file(
        request->head.op == SB_OP_METRICS ? metrics_write : status_write,
        &(struct viewer){.peer = &request->peer, .only = only}, &request->reply.message);
    if (report < 0)
        return report;
    return request_answer_with(request, (int[]){report, -1, -1, -1});
}
