#include "client/pq/errmsg.h"

#include <string.h>

#include "client/pq/slotbag-pq.h"

static _Thread_local char message[512];

void sb_pq_explain(const char *what, const char *cause)
{
    snprintf(message, sizeof(message), "%s%s%s", what, cause ? ": " : "", cause ? cause : "");
    message[strcspn(message, "\n")] = '\0';
    for (char *at = message; *at; at++)
        if ((unsigned char)*at < ' ' || *at == '\x7f')
            *at = '?';
}

int sb_pq_pass_on(int rc)
{
    return rc < 0 ? sb_pq_fail(rc, slotbag_errmsg(), NULL) : rc;
}

SB_PQ_EXPORT const char *slotbag_pq_errmsg(void)
{
    return message;
}
