/*
 * The sockets on which libpq has spoken during one login. It closes one that has timed out, but the
 * server counts that until it has closed its own end, so we keep a copy by which to tell.
 */
#ifndef SB_CONNECTOR_ATTEMPTS_H
#define SB_CONNECTOR_ATTEMPTS_H

#include <sys/types.h>

/* Start from zeroes. */
struct attempts {
    unsigned count;
    int sockets[16];
    ino_t latest;
};

/* Harmless if it has been noted before. A new one ends our half of the one before it. */
void attempts_note(struct attempts *attempts, int socket);

/* Gives the first that the server has not closed, or -1, and closes the rest. */
int attempts_end(struct attempts *attempts);

#endif
