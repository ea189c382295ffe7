/* The scenarios of test_every_step.c: who holds and who waits, and what the victim does. */
#ifndef TEST_SCENARIOS_H
#define TEST_SCENARIOS_H

#include "tests/support/harness_messages.h"

struct scenario {
    const char *name;
    const char *settings[6];
    struct expected_pool expected;
    /* Starts the workers. Gives the victim; or if that is the daemon, a member to kill, or NULL. */
    struct worker *(*set_up)(void);

    /* What a member does as the victim. Each time that it sleeps, the next of on_sleep runs. */
    child_step *step;
    long argument;
    int gives;
    bool needs_daemon;
    bool is_extra; /* any scenario: only with EVERY_STEP or TEST_FILTER */
    bool forces_bias;
    bool is_brief; /* it counts as a long path */
    void (*on_sleep[3])(void);
    bool (*overtaken_when)(void); /* at this moment another takes all that is free */
    void (*meanwhile)(void);      /* in a short stop; by default another takes all that is free */
    bool (*ends_with)(void);      /* holds after the path with no fault, if that is the one meant */

    /* The command that the daemon handles as the victim, if it does not handle a death. */
    const char *command[3];
    struct expected_pool expected_after;
};

#define COUNT(...) .settings = {"slots=2", __VA_ARGS__}, .expected = {.slots = 2}
#define BUFFERS(...) .settings = {"slots=2", "size=64", __VA_ARGS__}, .expected = {.slots = 2}
#define TOKENS(...) .settings = {"values=0,1", __VA_ARGS__}, .expected = {.slots = 2, .values = 0x3}

extern const struct scenario scenarios[];
extern const size_t scenario_count;
extern const struct scenario message_scenarios[];
extern const size_t message_scenario_count;
extern const struct scenario bias_scenarios[];
extern const size_t bias_scenario_count;

/* In a pool with queues. It joins beforehand, since later the daemon may be stopped. */
extern struct worker *sender;

void another_sends(void);
void another_queues(void);
bool is_wiped(const struct slotbag_lease *lease);

#endif
