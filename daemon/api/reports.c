#include "daemon/api/reports.h"

#include "common/cleanup.h"
#include "daemon/api/history_report.h"
#include "daemon/api/metrics.h"
#include "daemon/os/probes.h"
#include "daemon/os/user_names.h"

int serve_report(struct request *request)
{
    const struct sb_control_request *head = &request->head;
    if (head->op == SB_OP_HISTORY)
        return serve_history(request);
    if (probes.are_loading)
        return REFUSE(request, SB_TRY_AGAIN, "the daemon is still loading its probes");
    int rc = 0;
    struct pool *only = *head->name ? request_find_pool(request, MAY_SEE, &rc) : NULL;
    if (rc < 0)
        return rc;
    struct viewer viewer = {
        .peer = &request->peer, .only = only, .wants_jobs = head->index == SB_REPORT_WITH_JOBS};
    SB_AUTO_CLOSE int report = status_file(head->op == SB_OP_METRICS ? metrics_write : status_write,
                                           &viewer, &request->reply.message);
    if (report < 0)
        return report;
    if (head->op == SB_OP_STATUS && user_names_are_coming())
        return REFUSE(request, SB_TRY_AGAIN, "the daemon is looking up users' names");
    return request_answer_with(request, (int[]){report, -1, -1, -1});
}
