/*
 * Control messages. A connection carries one request and one reply, as SOCK_SEQPACKET packets.
 * Nobody stays connected, so there is nothing to restore when the daemon restarts, and every
 * request may be sent again. Clients never pass descriptors.
 */
#ifndef SB_COMMON_CONTROL_H
#define SB_COMMON_CONTROL_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/error.h"
#include "common/job_cancel.h"
#include "common/limits.h"
#include "common/settings.h"

/* Covers these messages, the report and the segment. The first field in every version; a
 * request's op, the number for a shutdown, and a reply's status and message stay put too. */
#define SB_PROTOCOL (0x53420000u | SB_LAYOUT_VERSION)

#define SB_OLDEST_KERNEL "5.14" /* MADV_POPULATE_WRITE */

enum sb_op {
    SB_OP_CREATE = 1,
    SB_OP_JOIN,
    SB_OP_STATUS,
    SB_OP_DESTROY,
    SB_OP_SHUTDOWN,
    SB_OP_NOTIFY, /* the daemon should read the segment again. -ESHUTDOWN if that is lost */
    SB_OP_SET,
    SB_OP_PAUSE,
    SB_OP_RESUME,
    SB_OP_ATTACH,   /* the sender is about to exec the command of the job that is this member */
    SB_OP_FETCH,    /* the descriptor of the connection in a slot that the sender holds */
    SB_OP_METRICS,  /* as a status request, but the file is in the Prometheus text format */
    SB_OP_RESERVED, /* the sender has reserved the buffers below `index` */
    SB_OP_DIAGNOSE, /* the reply's message says what is wrong with the sb_topic in `index` */
    SB_OP_REFRESH,  /* replace every slot that has been made */
    SB_OP_HOLD,     /* a descriptor that keeps a temporary pool for as long as it is open */
    SB_OP_WANT,     /* the sender's members want the `slots` of the settings: see pool/fit.h */
    SB_OP_HISTORY,  /* as a status request, but the file has the records of job_record.h */
    SB_OP_DRAIN,    /* its arguments are the values and the reason */
    SB_OP_UNDRAIN,  /* its argument is the values */
    SB_OP_CANCEL,   /* the job with the PID in `index`; `generation` is its grace, in ms */
    SB_OP_SHOW,     /* as a status request, but the file has the pools' settings */
    SB_OP_CHECK,    /* would a reload accept these settings? See api/config_check.h */
    SB_OP_RELOAD,
    SB_OP_FORGET_HOST, /* its argument is the host */
    SB_OP_STEP_DOWN,   /* stop, if this daemon started by itself */
};

enum sb_topic {
    SB_TOPIC_INHERITED, /* what a daemon still has from the client that started it */
    SB_TOPIC_BACKUP,
    SB_TOPIC_GUARDS,
    SB_TOPIC_HOLDERS,  /* of the pool that is named, and for how long */
    SB_TOPIC_USER,     /* the name of the uid in `generation`, if that has just cancelled a job */
    SB_TOPIC_SHORTAGE, /* why this host cannot lend all the slots of the named pool's cluster */
    SB_TOPIC_CONFIG,   /* why its configuration file was refused */
};

#define SB_REQUEST_FORCE 0x1u        /* destroy a pool that is in use */
#define SB_REQUEST_FOR_OTHERS 0x100u /* create a temporary pool that outlasts the sender */
#define SB_REQUEST_JOB 0x2u          /* join for a job */
#define SB_REQUEST_LEAVING 0x4u      /* notify that this membership has been closed */
#define SB_REQUEST_ON_DEMAND 0x8u    /* refresh, but make nothing until it is wanted */
#define SB_REQUEST_LOCAL 0x400u      /* destroy a pool of a cluster on this host only */
#define SB_REQUEST_ONLY_ASK 0x200u   /* answer as to a drain or a cancel, but change nothing */

/*
 * An sb_environment and packed settings may follow. A join with settings creates the pool first.
 * An operation's arguments, each with its NUL, take the place of the environment.
 */
struct sb_control_request {
    uint32_t protocol;
    uint16_t op;
    uint16_t flags;
    uint64_t pool_id;  /* if not 0, the name must still mean this pool */
    uint64_t job_mark; /* in a join for a job: see job_mark.h. 0 if its leftovers do not count */
    uint32_t member;   /* with the incarnation, the membership that is meant */
    uint32_t incarnation;
    uint32_t index;
    uint32_t generation; /* a second number, for the operations and topics that name it */
    uint32_t environment_length;
    uint32_t command_length; /* a job's words, each with its NUL, come before the environment */
    char name[SB_NAME_SIZE];
    char label[SB_NAME_SIZE];
};

/* The descriptors that come with the reply to a join. */
enum {
    SB_FD_LOCK,    /* holds the member's lock for as long as it is open or mapped */
    SB_FD_SEGMENT, /* of a temporary pool, it has a hold; then it also comes with a create */
    SB_FD_DATA,    /* absent for a count; also comes with a reservation */
    SB_FD_GUARD,   /* for a kind of pool that has one */
    SB_MAX_FDS,
};

#define SB_NO_FDS -1, -1, -1, -1

struct sb_membership {
    uint64_t pool_id;
    uint64_t size;                   /* of a buffer */
    uint64_t stride;                 /* from one slot's data to the next */
    uint32_t held_by_enclosing_jobs; /* for a job: by those that it is a descendant of */
    uint32_t member;
    uint32_t incarnation;
    uint32_t slot_count;
    uint32_t kind;
    uint32_t queue_count;
    uint32_t ring_size;
    uint32_t is_temporary;  /* also with SB_TRY_AGAIN, while such a pool's last run is ending */
    uint64_t data_offset;   /* what is before it is the queues' */
    char env[SB_NAME_SIZE]; /* in the reply to a job's join, and to an attach */
};

/* Whoever makes or grows a pool reserves its buffers, so that the daemon is not charged. */
struct sb_reservation {
    uint64_t pool_id;
    uint64_t offset; /* in the data file */
    uint64_t length; /* 0 if there is nothing to do */
    uint32_t slots;
    uint32_t unused;
};

/* The daemon is busy with this pool, or still starting: ask again. */
#define SB_TRY_AGAIN (-EINPROGRESS)

struct sb_control_reply {
    uint32_t protocol;
    int32_t status;
    struct sb_error message; /* the cause of a failure, or a remark on a success */
    struct sb_membership membership;
    struct sb_reservation reservation;
    struct sb_job_processes cancelled;
    uint32_t was_signalled; /* that job, by the daemon */
    uint32_t still_held;    /* slots with the values of a drain; 1 while a cancelled job lasts */
    uint32_t made_pool;
    uint32_t fd_mask; /* a bit for each descriptor that comes with it */
};

_Static_assert(sizeof(struct sb_control_request) == 176, "protocol changed");
_Static_assert(offsetof(struct sb_control_reply, message) == 8, "fixed in every version");

/* Neither blocks. Descriptors that are absent are -1. */
int sb_send_reply(int socket, struct sb_control_reply *reply, const int fds[SB_MAX_FDS]);
ssize_t sb_receive_reply(int socket, struct sb_control_reply *reply, int fds[SB_MAX_FDS]);
void sb_close_fds(int fds[SB_MAX_FDS]);

#endif
