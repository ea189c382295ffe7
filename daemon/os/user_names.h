/* Users' names, which are looked up off the loop and remembered for a while. */
#ifndef SB_OS_USER_NAMES_H
#define SB_OS_USER_NAMES_H

#include <stdbool.h>
#include <sys/types.h>

#include "common/limits.h"

struct user_name {
    char text[SB_USER_NAME_SIZE];
};

/* Never blocks. "" if the user has no name, or until the look-up that this starts has ended. */
struct user_name user_name(uid_t uid);
/* The name, or else the number. */
struct user_name user_text(uid_t uid);

/* Whether a name that is not yet known is expected so soon that a report should wait for it. */
bool user_names_are_coming(void);

#endif
