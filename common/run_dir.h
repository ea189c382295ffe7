/*
 * A daemon's run directory, which has its socket, its lock and its pools' records.
 *
 * A user's own is under /tmp. XDG_RUNTIME_DIR differs between a cron job and a login shell, and
 * logind empties /dev/shm at the last logout: either would make a second pool with the same tokens.
 */
#ifndef SB_COMMON_RUN_DIR_H
#define SB_COMMON_RUN_DIR_H

#include <stdbool.h>
#include <sys/un.h>

#include "common/error.h"

#define SB_DIR_VARIABLE "SLOTBAG_DIR"
#define SB_BACKUP_VARIABLE "SLOTBAG_BACKUP_DIR"
#define SB_SYSTEM_DIR "/run/slotbag"
#define SB_SYSTEM_BACKUP_DIR "/var/lib/slotbag"

#define SB_SOCKET_FILE "socket"
#define SB_LOCK_FILE "daemon.lock"
#define SB_LOG_FILE "daemon.log"
#define SB_SUPERVISED_FILE "supervised" /* present: clients leave starting the daemon to others */
#define SB_BACKUP_LINK "backup"         /* in a named run directory, to its backup */
#define SB_POOLS_DIR "pools"
/* Among the records: the variables of a daemon of another release, left by `slotbag shutdown`. */
#define SB_PREDECESSOR_FILE ".predecessor"
#define SB_RECORD_SUFFIX ".pool"

enum sb_run_dir_kind {
    SB_NAMED_RUN_DIR, /* SLOTBAG_DIR */
    SB_USER_RUN_DIR,
    SB_SYSTEM_RUN_DIR,
};

struct sb_run_dir {
    enum sb_run_dir_kind kind;
    char path[1024]; /* absolute */
};

/* The system's if that was chosen, else SLOTBAG_DIR if it is set, else the user's own. */
int sb_run_dir_own(struct sb_run_dir *run_dir, struct sb_error *error);
void sb_run_dir_system(struct sb_run_dir *run_dir);
void sb_run_dir_user(struct sb_run_dir *run_dir);
/* For --system. Unlike SLOTBAG_DIR, it is not passed on to a job's command. */
void sb_run_dir_choose_system(void);

/* Where a copy of the records lasts through a reboot. False for a named directory that has none. */
bool sb_run_dir_backup(const struct sb_run_dir *run_dir, struct sb_run_dir *backup);

/* Goes by its record, so it works while the daemon is down: 0, -ENOENT, or another failure. */
int sb_run_dir_has_pool(const struct sb_run_dir *run_dir, const char *name, struct sb_error *error);

/*
 * True from the moment a daemon takes the directory's lock, which is before it listens. Other users
 * cannot open the lock, so for them it means that the daemon listens, and asking wakes the daemon.
 */
bool sb_daemon_is_running(const struct sb_run_dir *run_dir);

/* An O_PATH descriptor of the directory. A user's own must be theirs, private and no symlink. */
int sb_run_dir_open(const struct sb_run_dir *run_dir, struct sb_error *error);

/* Goes by the directory's descriptor if its path is too long for a socket address. */
struct sockaddr_un sb_run_dir_socket(const struct sb_run_dir *run_dir, int directory);
/* A nonblocking socket that is connected to the daemon. */
int sb_run_dir_connect(const struct sb_run_dir *run_dir, struct sb_error *error);

/*
 * A run directory must not be on overlayfs, where a mapping holds the file beneath and so does not
 * keep a member's lock. In a container whose /tmp is an overlay, a user's own is in /dev/shm.
 */
bool sb_is_on_overlay(const char *path);

#endif
