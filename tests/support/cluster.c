#include "tests/support/cluster.h"

#include "common/run_dir.h"

#define MAX_SETTINGS 16

void on_host(const char *name)
{
    setenv(SB_DIR_VARIABLE, sandbox_path(format("host-%s", name)), true);
    setenv("SLOTBAG_HOST_NAME", name, true);
}

struct result create_on_host(const char *host, const struct etcd_servers *servers,
                             const char *const settings[])
{
    on_host(host);
    const char *arguments[4 + MAX_SETTINGS + 1] = {built("bin/slotbag"), "create", "p",
                                                   servers->setting};
    for (size_t i = 0; settings[i]; i++) {
        assert_true(i < MAX_SETTINGS);
        arguments[4 + i] = settings[i];
    }
    return program_finish(program_start(NULL, arguments));
}

static pid_t find_helper(pid_t daemon)
{
    pid_t child = 0;
    for (int nth = 0; (child = child_of(daemon, nth)); nth++)
        if (!strcmp(read_file(format("/proc/%d/comm", child)), "slotbag-cluster\n") &&
            !has_exited(child))
            break;
    return child;
}

pid_t cluster_helper_pid(void)
{
    pid_t daemon = daemon_pid();
    pid_t helper = 0;
    EVENTUALLY((helper = find_helper(daemon)));
    return helper;
}
