#include <errno.h>

#include "client/lib/errmsg.h"
#include "client/lib/handle.h"

SB_EXPORT int slotbag_create(const char *name, const char *const settings[])
{
    SB_AUTO_SETTINGS struct sb_settings parsed = {0};
    int rc = sb_check_name(name, &sb_last_error);
    for (size_t i = 0; rc == 0 && settings && settings[i]; i++)
        rc = sb_settings_put_pair(&parsed, settings[i], &sb_last_error);
    if (rc == 0)
        rc = sb_settings_finish(&parsed, &sb_last_error);
    struct sb_call call;
    if (rc == 0)
        rc = sb_call_creating(&call, SB_OP_CREATE, name, &parsed, &sb_last_error);
    struct sb_answer answer;
    if (rc == 0)
        rc = sb_call(&call, &answer, &sb_last_error);
    *sb_thread_warning() = rc == 0 ? answer.reply.message : (struct sb_error){""};
    return rc;
}
