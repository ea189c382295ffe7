/* Other people's programs, which a test may have to go without. */
#ifndef TEST_TOOLS_H
#define TEST_TOOLS_H

#include "tests/support/process.h"

/* Skips the test unless the program is on the PATH. */
static inline void require_tool(const char *name)
{
    if (RUN("sh", "-c", "command -v \"$0\"", name).status != 0)
        lacking(name);
}

#endif
