/* Finding a pool's daemon, and asking it something. */
#ifndef SB_LIB_REQUEST_H
#define SB_LIB_REQUEST_H

#include "common/control.h"
#include "common/run_dir.h"

#define SB_CALL_TIMEOUT_MS 10000
#define SB_DESTROY_TIMEOUT_MS 600000 /* for what may have to wait for tokens to be destroyed */

struct sb_call {
    struct sb_run_dir run_dir;
    struct sb_control_request request;
    const struct sb_settings *settings; /* or NULL */
    int timeout_ms;                     /* 0 for SB_CALL_TIMEOUT_MS */
    bool never_start;                   /* if there is no daemon, fail at once */
    bool attended; /* a person waits: a daemon that is down gets only the time to restart */
    void (*on_delay)(const char *cause); /* told once, when the call takes long; or NULL */
};

struct sb_answer {
    struct sb_control_reply reply;
    int fds[SB_MAX_FDS]; /* the caller's to close */
    void *lock_page;     /* after a join: the mapping that holds the member's lock */
};

/* Each names the pool and picks the daemon: the one that has it, or the one that should make it. */
int sb_call_existing(struct sb_call *call, enum sb_op op, const char *name, struct sb_error *error);
int sb_call_creating(struct sb_call *call, enum sb_op op, const char *name,
                     const struct sb_settings *settings, struct sb_error *error);

/* Starts the daemon if it may, and tries again if that one dies or is busy. */
int sb_call(const struct sb_call *call, struct sb_answer *answer, struct sb_error *error);

/* Says that a daemon which no client may start is down, and gives the code back. */
int sb_explain_absence(const struct sb_run_dir *run_dir, int code, struct sb_error *error);

/* A connected socket, or a negative errno. Starts nothing. */
int sb_connect(const struct sb_run_dir *run_dir, struct sb_error *error);

/* Never waits, and may be lost: the daemon's sweep would find the same. */
void sb_notify(const struct sb_run_dir *run_dir, const struct sb_control_request *about);

#endif
