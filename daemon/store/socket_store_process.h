/*
 * The other side of socket_store.h, which is slotbagd under another name. It starts in the records'
 * directory, with the daemon on its standard input and a listener on its standard output. The next
 * daemon connects there, and is sent each socket with one byte; that must hold between releases.
 */
#ifndef SB_STORE_SOCKET_STORE_PROCESS_H
#define SB_STORE_SOCKET_STORE_PROCESS_H

#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

#include "daemon/os/files.h"

#define SOCKET_STORE_PROGRAM "slotbag-sockets"
#define SOCKET_STORE_FILE "sockets.sock" /* in the daemon's directory */
#define SOCKET_STORE_WAIT_MS 500         /* for the other side, which may be stopped */

/* It comes with the slot's new socket, or with none. */
struct socket_store_message {
    struct file_name member_table;
    uint32_t index;
};

static inline bool await_event(int fd, short event, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = fd, .events = event}, 1, timeout_ms) > 0;
}

/* Exits at once, and goes on in a child, so that the daemon need not reap it later. */
_Noreturn void socket_store_main(void);

#endif
