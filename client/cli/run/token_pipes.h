/*
 * A build's side of GNU make's jobserver protocol: two FIFOs, and the variables that name them.
 *
 * A tool reads a byte, a token, before each job but its first, and writes it back afterwards. Every
 * tool reads the first FIFO. Make and cargo write to the second, which only the keeper reads, or
 * they would take each token back before the keeper saw it. Ninja can be given only one path, so it
 * writes to the first.
 */
#ifndef SB_RUN_TOKEN_PIPES_H
#define SB_RUN_TOKEN_PIPES_H

#include <stdbool.h>
#include <stddef.h>

#define MAX_TOKENS 4096u /* what fits in the smallest pipe */

struct token_pipes {
    char path[256]; /* of the first; the second's is longer */
    int offered;    /* neither of these blocks */
    int returned;
};

/* Chooses the path, and makes nothing yet. */
void token_pipes_name(struct token_pipes *pipes);
/* Each gives false with errno set if it fails. Making also opens them. */
bool token_pipes_make(struct token_pipes *pipes);
bool token_pipes_open(struct token_pipes *pipes);
void token_pipes_remove(const struct token_pipes *pipes);

/* For a process that is about to exec the build. `pool` is any text that identifies the pool. */
bool token_pipes_export(const struct token_pipes *pipes, const char *pool, unsigned slots);
/* Whether this process is inside a running build of that pool. If so, sets the path. */
bool token_pipes_inherit(struct token_pipes *pipes, const char *pool);

size_t tokens_count(int fifo);
/* Gives how many it got. */
size_t tokens_read(int fifo, size_t most);
void tokens_write(int fifo, size_t count);

#endif
