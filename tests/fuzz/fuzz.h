/* What every libFuzzer target has. */
#ifndef FUZZ_FUZZ_H
#define FUZZ_FUZZ_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* A broken promise is a crash, so that libFuzzer keeps the input. */
#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(#condition, __FILE__, __LINE__))
_Noreturn void fuzz_fail(const char *what, const char *file, int line);

/* Whether a failure's explanation is there, and is one line that is safe on a terminal. */
bool fuzz_is_explained(const struct sb_error *error);

/* Adds a first input to the directory that FUZZ_SEEDS names, if it names one. */
void fuzz_seed(const void *data, size_t size);

#endif
