/* What the trace has to say, and the forms in which it can say it. */
#ifndef SB_TRACE_RECORD_H
#define SB_TRACE_RECORD_H

#include <errno.h>

#include "bpf/wait.h"
#include "common/limits.h"
#include "common/proc.h"
#include "common/settings.h"

#define MAX_FRAMES 128
#define RANKED 5
#define ROOM_SUFFIX " (full)" /* after the queue of a sender */

struct process_id {
    uint32_t pid; /* 0 for nobody */
    uint32_t uid;
    char comm[SB_COMM_SIZE];
    char user[SB_USER_NAME_SIZE]; /* "" if it was not seen to join */
    char label[SB_NAME_SIZE];
};

struct frame {
    uint64_t address;     /* within its file */
    const char *function; /* or NULL */
    const char *file;
    const char *source; /* or NULL */
    int line;
};

/* Innermost first. */
struct stack {
    size_t depth;
    const struct frame *frames[MAX_FRAMES];
};

enum record_kind {
    RECORD_WAIT,
    RECORD_WAITING, /* notice of a wait that drags on; it has a RECORD_WAIT too, in the end */
    RECORD_DEATH,
    RECORD_RECLAIM,
};

struct record {
    enum record_kind kind;
    int64_t time_ns; /* monotonic; of a wait, its end */
    const char *pool;
    struct process_id who;
    uint32_t tid; /* 0 if it is not about one thread */
    int32_t slot; /* or -1 */

    int64_t waited_ns;
    int outcome; /* 0, or a negative errno */
    uint32_t need;
    struct process_id behind;
    const char *queue;         /* of a receiver; else NULL */
    const struct stack *stack; /* or NULL */

    const char *manner; /* of a death */
    uint32_t held;
};

/* The waiting that one holder caused. */
struct blocker {
    struct {
        const char *pool;
        struct process_id holder;
    } key;
    uint64_t waits;
    int64_t waited_ns;
};

/* Of borrowers' waits: a receiver with nothing to do is no sign of trouble. */
struct summary {
    uint64_t waits;
    uint64_t timed_out;
    uint64_t died;
    uint64_t unfinished;
    int64_t waited_ns;
    size_t worst_count;
    struct record worst[RANKED];
    size_t blocker_count;
    struct blocker blockers[RANKED];
};

void summary_add(const struct record *record);
const struct summary *summary_finish(void);

const char *outcome_text(int outcome);
/* Nanoseconds since the epoch. */
int64_t wall_time_ns(int64_t monotonic_ns);

struct format {
    void (*begin)(void); /* or NULL */
    void (*record)(const struct record *record);
    void (*lost)(uint64_t count);
    void (*histogram)(const char *pool, const uint64_t buckets[WAIT_BUCKETS]);
    /* After histograms there is no summary. */
    void (*end)(const struct summary *summary, uint64_t lost);
};

#endif
