/* Reading a password file, which may be a FIFO or on a hung file system, outside the loop. */
#ifndef SB_OS_PASSWORD_H
#define SB_OS_PASSWORD_H

#include <stddef.h>
#include <stdint.h>

#include "common/error.h"
#include "common/limits.h"

#define PASSWORD_SIZE (SB_MAX_POSTGRES_PASSWORD + 2)

/* Start from zeroes, with on_done set. It is called once, if the reading could be started. */
struct password_request {
    void (*on_done)(struct password_request *request, const char *password /* or NULL */,
                    const struct sb_error *error);
    struct password_reading *reading;
};

/* `most` is the longest that the password may be, and is less than PASSWORD_SIZE - 1. */
int password_read(struct password_request *request, const char *path, size_t most,
                  int64_t timeout_ns, struct sb_error *error);
void password_cancel(struct password_request *request);

#endif
