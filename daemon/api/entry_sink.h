#ifndef SB_API_ENTRY_SINK_H
#define SB_API_ENTRY_SINK_H

#include "common/report.h"

/* Takes a pool's entries, one by one. */
struct entry_sink {
    void (*take)(struct entry_sink *sink, enum sb_entry_type type, const void *body, size_t size,
                 const char *text);
    bool wants_members; /* each costs a read of /proc */
    bool wants_jobs;
};

#endif
