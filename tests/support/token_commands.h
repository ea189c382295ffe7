/*
 * Commands for the pool "p", whose tokens are directories in $WORK/made. Each command notes its
 * runs in $WORK/NAME.runs, waits while the flag $WORK/NAME.shut exists, and fails while
 * $WORK/NAME.fails does.
 */
#ifndef TEST_TOKEN_COMMANDS_H
#define TEST_TOKEN_COMMANDS_H

#include "tests/support/pools.h"

#define HOOK(name, work)                                                                           \
    name "=cd \"$WORK\"; echo $$ >> " name ".runs; while [ -e " name ".shut ]; do sleep 0.01; "    \
         "done; if [ -e " name ".fails ]; then echo " name " says no >&2; exit 3; fi; " work
#define MAKE HOOK("create", "echo chatter; mktemp -d \"$WORK/made/XXXXXX\"")
#define VALIDATE HOOK("validate", "[ -d \"$SLOTBAG_VALUE\" ] && [ ! -e \"$SLOTBAG_VALUE/rot\" ]")
#define RESET HOOK("reset", "rm -f \"$SLOTBAG_VALUE/dirt\"")
#define DESTROY HOOK("destroy", "rm -rf \"$SLOTBAG_VALUE\"")

int token_commands_enter(void **state);

#define TOKEN_TEST(function)                                                                       \
    cmocka_unit_test_setup_teardown(function, token_commands_enter, sandbox_leave)

void create_flag(const char *name);
void remove_flag(const char *name);
size_t runs_of(const char *command);
pid_t first_run_of(const char *command);
size_t tokens_in_existence(void);
bool exists(const char *path);
char *leave_in(const char *directory, const char *name);

/* Borrows and returns, and gives the value. */
char *use_once(struct slotbag *pool);

void assert_destroys_all(void);

#endif
