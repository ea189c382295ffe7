/* A mutex that fork() waits for: it guards what a child must never inherit half done. It nests. */
#ifndef SB_LIB_FORK_GUARD_H
#define SB_LIB_FORK_GUARD_H

void sb_fork_guard_lock(void);
void sb_fork_guard_unlock(void);

#endif
