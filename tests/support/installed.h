/* Installing what has been built, and building programs with it. */
#ifndef TEST_INSTALLED_H
#define TEST_INSTALLED_H

#include "tests/support/process.h"

/* The output of a script, every command of which must succeed. */
#define SHELL(...) script_output(format(__VA_ARGS__))
char *script_output(const char *script);

/* Removed when the test ends. Not in the sandbox, whose file system may forbid running programs. */
const char *scratch_directory(void);

void require_source_tree(void);

/* Runs make without building again or writing to the build directory. */
void run_make(const char *goals);
const char *installed_prefix(void);

/* For the shell: a program must be built with the sanitizers that the library was. */
const char *matching_compiler(void);

#endif
