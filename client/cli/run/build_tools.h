/* The commands that are known to ignore a jobserver, which `run --jobserver` refuses. */
#ifndef SB_RUN_BUILD_TOOLS_H
#define SB_RUN_BUILD_TOOLS_H

/* Exits, with what to do instead, if this is such a command. */
void check_build_tool(char **command);

#endif
