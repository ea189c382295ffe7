/* SPDX-License-Identifier: MIT */
/* Numbers to and from text. */
#ifndef BENCH_NUMBER_H
#define BENCH_NUMBER_H

#include <stdint.h>

struct number {
    char text[24];
};

/* Three significant digits, with k, M or G from 10,000 up. NAN is a dash. */
struct number number(double value);

/* Reads the decimal number at *text, which must be there, and moves *text past it. */
int64_t take_number(const char **text);

#endif
