#include "daemon/connector/privileges.h"

#include <pwd.h>
#include <stdbool.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/os/privileges.h"

/*
 * Whoever can write libpq's files can name a server of their own, and be sent the password. Before
 * release 15 it finds the home directory without HOME, so the files are named too. The CRL is not,
 * since a missing one would make it ignore sslcrldir.
 */
static void leave_home(void)
{
    setenv("HOME", NO_HOME, true);
    setenv("PGSERVICEFILE", "/dev/null", false); /* it must exist */
    setenv("PGPASSFILE", NO_HOME "/.pgpass", false);
    setenv("PGSSLROOTCERT", NO_TLS_FILES "root.crt", false);
    setenv("PGSSLCERT", NO_TLS_FILES "postgresql.crt", false);
    setenv("PGSSLKEY", NO_TLS_FILES "postgresql.key", false);
}

/* libpq refuses TLS if it may not look for a certificate in HOME, as after `sudo slotbag create`.
 */
static void choose_home(void)
{
    const char *home = getenv("HOME");
    if (home && (!strcmp(home, NO_HOME) || access(home, X_OK) == 0))
        return;
    const struct passwd *account = getpwuid(geteuid());
    setenv("HOME", account && access(account->pw_dir, X_OK) == 0 ? account->pw_dir : NO_HOME, true);
}

int connector_drop_privileges(const char *user, struct sb_error *error)
{
    int rc = privileges_drop(user, error);
    if (rc < 0)
        return rc;
    if (rc > 0)
        leave_home();
    choose_home();
    return 0;
}
