#include "daemon/migrate.h"

int migrate_pool(const char *name, struct sb_error *error)
{
    (void)name, (void)error;
    return 0;
}
