/* What the daemon sends to a server to log in or to ping it, and the reply that it expects. */
#ifndef SB_KIND_HANDSHAKE_H
#define SB_KIND_HANDSHAKE_H

#include "common/endpoint.h"
#include "common/settings.h"
#include "daemon/os/password.h"

enum reply_match {
    REPLY_INCOMPLETE,
    REPLY_RIGHT,
    REPLY_WRONG,
};

struct handshake {
    struct sb_bytes send;
    struct sb_bytes expect; /* empty if a login has nothing to do */
    struct sb_bytes received;
    /* For a reply that is more than fixed bytes, or NULL. It may say in `failure` what is wrong. */
    enum reply_match (*match)(struct handshake *handshake);
    struct sb_error failure;
    char password[PASSWORD_SIZE];
};

/* Start from zeroes, but for the password if the pool has one. */
int handshake_for_login(const struct sb_settings *settings, unsigned database,
                        struct handshake *handshake, struct sb_error *error);
int handshake_for_ping(const struct sb_settings *settings, struct handshake *handshake,
                       struct sb_error *error);

enum reply_match handshake_match(struct handshake *handshake);

/*
 * The start of what was received, for an error. Servers echo what they do not understand, so it is
 * withheld if it resembles the password, or if the pool has one that the handshake has not been
 * given. A known error's code is always shown.
 */
void handshake_quote(const struct sb_settings *settings, const struct handshake *handshake,
                     char *quote, size_t size);

#endif
