/* SPDX-License-Identifier: MIT */
#include "bench_postgres_servers.h"

#include <err.h>
#include <fcntl.h>
#include <glob.h>
#include <grp.h>
#include <libgen.h>
#include <libpq-fe.h>
#include <signal.h>
#include <sys/prctl.h>

#include "child.h"
#include "os.h"

#define NOBODY 65534
#define START_LIMIT_NS (10 * SB_SECOND)
#define PGBOUNCER "/usr/sbin/pgbouncer"

struct launch {
    const char *directory;
    const char *const *argv;
};

/* Neither server will run as root. A change of user cancels the signal at the parent's death. */
static void launch(void *argument)
{
    const struct launch *launch = argument;

    if (chdir(launch->directory) != 0 ||
        (geteuid() == 0 && (chown(".", NOBODY, NOBODY) != 0 || setgroups(0, NULL) != 0 ||
                            setgid(NOBODY) != 0 || setuid(NOBODY) != 0)) ||
        prctl(PR_SET_PDEATHSIG, SIGQUIT) != 0)
        err(EXIT_FAILURE, "%s", launch->directory);

    int log = open("log", O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    if (dup2(log, STDOUT_FILENO) >= 0 && dup2(log, STDERR_FILENO) >= 0)
        execvp(launch->argv[0], (char *const *)launch->argv);
    err(EXIT_FAILURE, "%s", launch->argv[0]);
}

#define START(servers, ...)                                                                        \
    child_start(launch, &(struct launch){(servers)->directory, (const char *[]){__VA_ARGS__, NULL}})

static void await_server(const char *options)
{
    for (int64_t began_ns = sb_now_ns(); PQping(options) != PQPING_OK; sleep_ns(10 * SB_MS))
        if (sb_now_ns() - began_ns > START_LIMIT_NS)
            errx(EXIT_FAILURE, "no server came up at %s", options);
}

static void write_text(const char *directory, const char *name, const char *text)
{
    SB_AUTO_FREE char *path = format("%s/%s", directory, name);
    FILE *file = fopen(path, "we");

    if (!file || fputs(text, file) < 0 || fclose(file) != 0)
        err(EXIT_FAILURE, "%s", path);
}

static void start_server(struct postgres_servers *servers, const char *programs, bool tls)
{
    SB_AUTO_FREE char *initdb = format("%s/initdb", programs);
    SB_AUTO_FREE char *postgres = format("%s/postgres", programs);
    SB_AUTO_FREE char *port = format("%d", servers->port.number);

    child_finish(START(servers, initdb, "--no-sync", "--no-locale", "-E", "UTF8", "-A", "trust",
                       "-U", "bench", "-D", "data"));
    if (tls)
        child_finish(START(servers, "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes",
                           "-subj", "/CN=bench", "-keyout", "data/server.key", "-out",
                           "data/server.crt"));
    servers->server_pid = START(servers, postgres, "-D", "data", "-F", "-h", "127.0.0.1", "-p",
                                port, "-k", "", "-c", tls ? "ssl=on" : "ssl=off");
    await_server(servers->direct);
}

static void start_proxy(struct postgres_servers *servers, unsigned connections, const char *sslmode)
{
    SB_AUTO_FREE char *settings =
        format("[databases]\npostgres = host=127.0.0.1 port=%d user=bench\n"
               "[pgbouncer]\nunix_socket_dir = %s\nlisten_port = 6432\nauth_type = any\n"
               "pool_mode = transaction\ndefault_pool_size = %u\nmin_pool_size = %u\n"
               "max_client_conn = 200\nserver_tls_sslmode = %s\n",
               servers->port.number, servers->directory, connections, connections, sslmode);

    write_text(servers->directory, "pgbouncer.ini", settings);
    servers->proxy_pid = START(servers, PGBOUNCER, "-q", "pgbouncer.ini");
    await_server(servers->through_proxy);
}

static void remove_directory(void *directory)
{
    scratch_remove(directory);
}

struct postgres_servers postgres_servers_start(unsigned connections, bool tls)
{
    const char *sslmode = tls ? "require" : "disable";
    struct postgres_servers servers = {.directory = scratch_create(), .port = reserve_port()};
    glob_t found = {0};

    servers.cleanup_pid = cleanup_start(remove_directory, servers.directory);
    servers.direct = format("host=127.0.0.1 port=%d user=bench dbname=postgres sslmode=%s",
                            servers.port.number, sslmode);
    servers.through_proxy =
        format("host=%s port=6432 user=bench dbname=postgres", servers.directory);
    if (glob("/usr/lib/postgresql/*/bin/initdb", 0, NULL, &found) == 0)
        start_server(&servers, dirname(found.gl_pathv[found.gl_pathc - 1]), tls);
    else
        servers.why_no_server = "needs postgresql";
    globfree(&found);
    servers.why_no_proxy = access(PGBOUNCER, X_OK) == 0 ? servers.why_no_server : "needs pgbouncer";
    if (!servers.why_no_proxy)
        start_proxy(&servers, connections, sslmode);
    return servers;
}

void postgres_servers_stop(struct postgres_servers *servers)
{
    if (servers->proxy_pid)
        child_kill(servers->proxy_pid);
    if (servers->server_pid) {
        kill(servers->server_pid, SIGINT);
        child_finish(servers->server_pid);
    }
    cleanup_finish(servers->cleanup_pid);
    close(servers->port.fd);
    free(servers->directory);
    free(servers->direct);
    free(servers->through_proxy);
}
