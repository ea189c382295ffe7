#include "tests/support/postgres.h"

#include <glob.h>
#include <pwd.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>

#include "tests/support/host.h"

#define NOBODY 65534

/* Outlives the sandboxes. */
static char template_root[] = "/dev/shm/slotbag-postgres-XXXXXX";
static pid_t template_owner;

/* Debian keeps the server's programs off the PATH. */
static const char *program_path(const char *name)
{
    if (getenv("TEST_POSTGRES_BIN"))
        return format("%s/%s", getenv("TEST_POSTGRES_BIN"), name);
    glob_t found = {0};
    glob(format("/usr/lib/postgresql/*/bin/%s", name), 0, NULL, &found);
    const char *path = found.gl_pathc ? format("%s", found.gl_pathv[found.gl_pathc - 1]) : name;
    globfree(&found);
    return path;
}

/* PostgreSQL refuses to run as root. */
static void leave_root(void)
{
    if (geteuid() == 0)
        become_user(&(struct user){NOBODY, NOBODY, 0});
    if (chdir("/") < 0)
        _exit(1);
}

static void give_to_server(const char *path)
{
    if (geteuid() == 0)
        assert_int_equal(chown(path, NOBODY, NOBODY), 0);
}

#define START_AS_SERVER(...) program_start(leave_root, (const char *const[]){__VA_ARGS__, NULL})
#define RUN_AS_SERVER(...) program_finish(START_AS_SERVER(__VA_ARGS__))

static void remove_template(void)
{
    if (getpid() != template_owner)
        return;
    pid_t pid = fork_child();
    if (pid == 0)
        _exit(execlp("rm", "rm", "-rf", template_root, NULL));
    await_exit(pid);
}

static const char *template_directory(void)
{
    if (!getpwuid(geteuid()))
        lacking("a user that has a name, as initdb does");
    if (!template_owner) {
        assert_non_null(mkdtemp(template_root));
        give_to_server(template_root);
        template_owner = getpid();
        atexit(remove_template);
    }
    const char *data = format("%s/data", template_root);
    if (access(data, F_OK) == 0)
        return data;
    struct result result = RUN_AS_SERVER(program_path("initdb"), "--no-sync", "--no-locale", "-E",
                                         "UTF8", "--wal-segsize=1", "-U", "admin", "-D", data);
    if (result.status == 127)
        lacking("postgresql");
    succeeded(result);
    static const char script[] =
        "printf '%s\\n' \"create role app login password '" POSTGRES_PASSWORD "'\" "
        "'alter database postgres owner to app' 'alter database postgres rename to shop' | "
        "\"$0\" --single -F -D \"$1\" -c exit_on_error=on template1";
    succeeded(RUN_AS_SERVER("sh", "-c", script, program_path("postgres"), data));
    return data;
}

static const char *tls_settings(struct postgres *server)
{
    server->ca.file = sandbox_path("postgres-ca.crt");
    server->ca.key = sandbox_path("postgres-ca.key");
    if (access(server->ca.file, F_OK) < 0) {
        make_certificate("postgres-ca", NULL);
        give_to_server(make_certificate("localhost", &server->ca).key);
    }
    return format("ssl=on\nssl_ca_file='%s'\nssl_cert_file='%s'\nssl_key_file='%s'\n",
                  server->ca.file, sandbox_path("localhost.crt"), sandbox_path("localhost.key"));
}

static void stop_at_test_end(void *argument)
{
    struct postgres *server = argument;
    if (server->pid && !has_exited(server->pid)) {
        continue_process(server->pid);
        stop_postgres(server, SIGQUIT);
    }
    free(server);
}

struct postgres *start_postgres(struct postgres_options options)
{
    const char *template = template_directory();
    struct postgres *server = calloc(1, sizeof(*server));
    assert_non_null(server);
    at_test_end(stop_at_test_end, server);
    server->address = reserve_address(AF_INET);
    unsigned port = server->address.port;
    server->uri = format("postgresql://app:" POSTGRES_PASSWORD "@127.0.0.1:%u/shop", port);
    server->setting = format("connect=%s", server->uri);
    server->directory = sandbox_path(format("postgres-%u", port));
    const char *data = format("%s/data", server->directory);
    assert_int_equal(mkdir(server->directory, 0755), 0);
    give_to_server(server->directory);
    succeeded(RUN_AS_SERVER("cp", "-a", template, data));
    write_file(format("%s/postgresql.conf", data),
               format("listen_addresses='127.0.0.1'\nport=%u\nunix_socket_directories='%s'\n"
                      "fsync=off\nshared_buffers=8MB\nautovacuum=off\njit=off\n"
                      "dynamic_shared_memory_type=mmap\n%s",
                      port, server->directory, options.tls ? tls_settings(server) : ""));
    write_file(format("%s/pg_hba.conf", data),
               format("%s\nlocal all admin trust\nlocal all all scram-sha-256\n"
                      "host all all 127.0.0.1/32 scram-sha-256\n",
                      options.access ? options.access : ""));
    if (options.standby)
        write_file(format("%s/standby.signal", data), "");
    start_postgres_again(server);
    if (options.connection_limit)
        ask_postgres(server,
                     format("alter role app connection limit %u", options.connection_limit));
    return server;
}

void start_postgres_again(struct postgres *server)
{
    struct program program =
        START_AS_SERVER(program_path("postgres"), "-D", format("%s/data", server->directory));
    server->pid = program.pid;
    server->log = program.err_path;
    EVENTUALLY(strstr(read_file(server->log), "is ready to accept") || has_exited(server->pid));
    if (has_exited(server->pid))
        fail_msg("postgres did not start: %.900s", read_file(server->log));
}

void stop_postgres(struct postgres *server, int signal)
{
    assert_true(server->pid > 1);
    assert_int_equal(kill(server->pid, signal), 0);
    await_exit(server->pid);
    server->pid = 0;
}

char *ask_postgres(const struct postgres *server, const char *statement)
{
    char *out = succeeded(RUN(program_path("psql"), "-XAtq", "-h", server->directory, "-p",
                              format("%u", server->address.port), "-U", "admin", "-d", "shop", "-c",
                              statement))
                    .out;
    return format("%.*s", *out ? (int)strlen(out) - 1 : 0, out);
}
