/* A pool for a member to misbehave in, beside another that must come to no harm. */
#ifndef TEST_BYSTANDER_H
#define TEST_BYSTANDER_H

#include "tests/support/daemon.h"

#define OWN_SLOTS 4
#define WORDS_START sizeof(struct sb_segment)
#define WORDS_LENGTH (OWN_SLOTS * sizeof(struct sb_slot))

/* A daemon with the pool "own", and a bystander's pool in which a slot is held throughout. */
struct fixture {
    pid_t daemon;
    struct child bystander;
};

void create_own(void);
struct fixture set_up_pools(void (*prepare)(void));

/* By PID, since a daemon that had crashed would be replaced without a word. */
void assert_unharmed(struct fixture fixture);

void fill_with_noise(void *bytes, size_t length);

/* Fails unless the answer is a refusal in words, with no descriptors. */
struct sb_control_reply refusal_of(const void *packet, size_t length);

#endif
