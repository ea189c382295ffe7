#include "daemon/store/host.h"

#include <fcntl.h>
#include <sys/random.h>
#include <sys/utsname.h>

#include "common/cleanup.h"
#include "common/values.h"
#include "daemon/store/store.h"

const char *host_name(void)
{
    static struct utsname system;
    const char *given = getenv(HOST_NAME_VARIABLE);
    if (given && *given)
        return given;
    uname(&system);
    return system.nodename;
}

uint64_t host_fingerprint(void)
{
    char machine[64] = "";
    SB_AUTO_CLOSE int fd = open("/etc/machine-id", O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && read(fd, machine, sizeof(machine) - 1) < 0)
        *machine = '\0';
    return (sb_value_hash(machine) * 31 + sb_value_hash(host_name())) * 31 +
           sb_value_hash(store.run_dir.path);
}

/* Unlike other ids it must differ between clones at their first boot, so this waits for entropy. */
uint64_t host_new_id(void)
{
    uint64_t id = 0;
    if (TEMP_FAILURE_RETRY(getrandom(&id, sizeof(id), 0)) < 0)
        id = host_fingerprint() ^ sb_value_hash(store.boot_id);
    return id | UINT64_C(1) << 63;
}
