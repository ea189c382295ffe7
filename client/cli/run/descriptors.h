/* Which descriptors the command inherits, and which the job's other processes keep. */
#ifndef SB_RUN_DESCRIPTORS_H
#define SB_RUN_DESCRIPTORS_H

#include "common/cleanup.h"

/* Gives a copy that the command will inherit, or -1. */
int keep_across_exec(int fd);

/* Closes what the command has inherited, so that its pipes end when it closes them. */
#define CLOSE_ALL_BUT(...) close_all_but((int[]){__VA_ARGS__}, SB_LENGTH(((int[]){__VA_ARGS__})))
void close_all_but(const int kept[], size_t count);

#endif
