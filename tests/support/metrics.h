/* Reading the metrics of the pool "p". */
#ifndef TEST_METRICS_H
#define TEST_METRICS_H

#include "tests/support/sandbox.h"

#define ABSENT (-1)

char *metrics(void);

/* `labels` are those after the pool's. */
double sample_in(const char *text, const char *name, const char *labels);

#define ASSERT_SAMPLE(text, name, labels, value)                                                   \
    assert_int_equal((long)sample_in(text, name, labels), value)

void promtool_accepts(const char *text);

#endif
