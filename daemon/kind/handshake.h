/* What the daemon says to a server, and what it must hear back: a handshake or a ping. */
#ifndef SB_KIND_HANDSHAKE_H
#define SB_KIND_HANDSHAKE_H

#include "common/endpoint.h"
#include "common/settings.h"
#include "daemon/os/password.h"

struct script {
    struct sb_bytes send;
    struct sb_bytes expect; /* empty if there is nothing to do */
    struct sb_bytes heard;
    char password[PASSWORD_SIZE];
};

/* Start from zeroes, but for the password if the pool has one. */
int script_for_handshake(const struct sb_settings *settings, struct script *script,
                         struct sb_error *error);
int script_for_ping(const struct sb_settings *settings, struct script *script,
                    struct sb_error *error);

enum verdict_on_reply {
    REPLY_INCOMPLETE,
    REPLY_RIGHT,
    REPLY_WRONG,
};

enum verdict_on_reply script_judge(const struct script *script);

/*
 * The start of what was heard, for an error. Servers echo what they do not understand, so it is
 * withheld if it resembles the password, or if the pool has one that the script has not been given.
 */
void script_quote(const struct sb_settings *settings, const struct script *script, char *quote,
                  size_t size);

#endif
