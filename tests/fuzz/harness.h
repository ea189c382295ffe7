/* The daemon inside the fuzzer's process, which is also its only client. */
#ifndef FUZZ_HARNESS_H
#define FUZZ_HARNESS_H

#include "daemon/pool/pool.h"
#include "tests/fuzz/fuzz.h"

/* A request, and room for its settings. */
struct packet {
    struct sb_control_request request;
    char settings[1024];
    size_t length; /* from the start of the request */
};

/* The settings, which may be "", are separated by spaces. */
struct packet harness_packet(enum sb_op op, const char *name, const char *settings);

struct answer {
    struct sb_control_reply reply;
    int lock; /* after a join: the membership lasts until this is closed. Else -1 */
};

/* Serves from SLOTBAG_DIR, which must be set: never from the user's own directory. */
void harness_open(void);

/* Fails unless the answer, and any report that comes with it, is well formed. */
struct answer harness_serve(const void *packet, size_t length);
struct answer harness_ask(enum sb_op op, const char *name, const char *settings);

/* Lets the daemon do what it has put off. */
void harness_turn(void);

/* Around each input. The end destroys every pool, and fails if a file or a descriptor is left. */
void harness_begin(void);
void harness_end(void);

#endif
