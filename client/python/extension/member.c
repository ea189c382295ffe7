/* Opening and closing the pools that this process uses. */
#include "client/python/extension/binding.h"

struct sbpy_member *sbpy_member_open(const struct sb_call *call, uint64_t flags)
{
    struct sbpy_member *member = PyMem_Calloc(1, sizeof(*member));
    if (!member) {
        PyErr_NoMemory();
        return NULL;
    }
    SB_AUTO_CLOSE int data_fd = -1;
    struct sb_call opening = *call;
    opening.data_fd = &data_fd;
    struct sb_control_reply reply;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = sb_open(&opening, flags, &member->pool, &reply);
    PyEval_RestoreThread(thread);
    if (rc == 0) {
        member->buffer_size = reply.membership.size;
        member->traits = sb_kind_traits((enum sb_kind)reply.membership.kind);
        memcpy(member->name, call->request.name, sizeof(member->name));
        if (member->traits->has_buffers)
            rc = sb_windows_new(member->pool, data_fd, &member->windows);
    }
    if (rc == 0)
        return member;
    sbpy_raise(rc);
    slotbag_close(member->pool);
    PyMem_Free(member);
    return NULL;
}

void sbpy_member_close(struct sbpy_member *member)
{
    if (!member->windows || sb_lingering_leave(member->pool, sbpy_is_only_thread())) {
        sb_windows_free(member->windows);
        slotbag_close(member->pool);
    }
    PyMem_Free(member);
}
