/* The daemon's directory, and the locks that make it the only daemon there. */
#ifndef SB_STORE_STORE_H
#define SB_STORE_STORE_H

#include <stdint.h>

#include "common/environment.h"
#include "common/run_dir.h"
#include "daemon/os/descriptors.h"

#define BOOT_ID_SIZE 40

struct store {
    struct sb_run_dir run_dir;
    int directory;
    int pools; /* the records' directory */
    int lock;
    int guard;
    uint32_t parent_id; /* tells one /tmp from another that is mounted at the same path; never 0 */
    char boot_id[BOOT_ID_SIZE];
    bool on_demand;                    /* it drops what it inherited from its starter */
    struct sb_environment environment; /* its own, for commands that no client has set */
};

extern struct store store;

/* -EALREADY if another daemon still has the directory after wait_ms. */
int store_open(const struct sb_run_dir *run_dir, int wait_ms, struct sb_error *error);
void store_close(void);

/* Makes again whatever of the directory and its locks has been removed. */
int store_recreate(struct sb_error *error);

/*
 * Gives the directory for records in a run directory, both made if need be, and locked against
 * other daemons: -EALREADY if one has it. The daemon gets SIGIO when a file is removed from it.
 */
int store_open_records(const struct sb_run_dir *run_dir, struct sb_error *error);

#endif
