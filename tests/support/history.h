/* Reading `slotbag history --json`, and jobs that run until the test ends them. */
#ifndef TEST_HISTORY_H
#define TEST_HISTORY_H

#include "tests/support/daemon.h"
#include "tests/support/expect.h"

#define UNTIL_TOLD "until [ -e \"$SLOTBAG_DIR/../told\" ]; do sleep 0.01; done"
void tell_jobs_to_end(void);

/* It lasts until the test ends. */
const json_t *history_in(struct result result);
#define HISTORY(...) history_in(SLOTBAG("history", "--json", __VA_ARGS__))

size_t count_jobs(const json_t *history);
const json_t *job_in(const json_t *history, size_t index);
/* Until that job of the pool "p" is in this state. */
const json_t *await_job(size_t index, const char *state);

/* A list of strings, with commas between. */
const char *words_in(const json_t *object, const char *field);
double time_in(const json_t *object, const char *field);

#endif
