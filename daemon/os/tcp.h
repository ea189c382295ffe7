/* Listening on TCP, and finding out who has connected. */
#ifndef SB_OS_TCP_H
#define SB_OS_TCP_H

#include <sys/types.h>

#include "common/error.h"

#define TCP_STRANGER ((uid_t)-1)

/* Gives a socket that listens at [HOST:]PORT. Port 0 is any that is free. */
int tcp_listen(const char *address, struct sb_error *error);

struct tcp_name {
    char text[80];
};

/* Our own end, as HOST:PORT. */
struct tcp_name tcp_name(int socket);

/* The owner of the other end, if that is an open socket of this host; else TCP_STRANGER. */
uid_t tcp_peer_uid(int socket);

#endif
