/*
 * A private PostgreSQL in the test's sandbox. initdb runs once for a suite, and each server gets a
 * copy. The role "app" owns the database "shop". It logs in by SCRAM, and the role "admin", a
 * superuser, without a password. TEST_POSTGRES_BIN may name the directory of another release's
 * programs.
 */
#ifndef TEST_POSTGRES_H
#define TEST_POSTGRES_H

#include "tests/support/certificates.h"
#include "tests/support/servers.h"

#define POSTGRES_PASSWORD "s3cret-Xq7"

struct postgres_options {
    unsigned connection_limit; /* of "app"; 0 is none */
    bool tls;                  /* with a certificate for "localhost" */
    bool standby;              /* of no primary. pg_promote() ends that */
    const char *access;        /* lines to go first in pg_hba.conf, or NULL */
};

struct postgres {
    struct server_address address;
    const char *directory; /* of its data, and of its Unix socket */
    const char *uri;       /* for "app", with the password */
    const char *setting;   /* connect=URI */
    const char *log;       /* the file's path */
    struct certificate ca; /* with TLS. The server trusts it for clients too */
    pid_t pid;
};

/* Returns once it takes connections. It is stopped when the test ends. */
struct postgres *start_postgres(struct postgres_options options);

/* With SIGINT it ends its sessions in order, and with SIGQUIT as in a crash. */
void stop_postgres(struct postgres *server, int signal);
void start_postgres_again(struct postgres *server);

/* Runs a statement in "shop" as "admin". Gives what psql prints, without the last newline. */
char *ask_postgres(const struct postgres *server, const char *statement);

#endif
