/*
 * libpq has no call that gives the cancel key or lists the server's parameters, so both are read
 * from its trace of the login, whose format its manual describes.
 */
#include "daemon/connector/postgres.h"

#include <ctype.h>
#include <fcntl.h>
#include <libpq-fe.h>
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/connector/attempts.h"
#include "daemon/connector/privileges.h"
#include "daemon/connector/tls.h"

#define LEAST_TIMEOUT_S 2           /* libpq's own, before release 17 */
#define LOOK_UP_NS (30 * SB_SECOND) /* for the resolver to give up on a name by itself */
#define FIRST_WITH_SYSTEM_STORE 160000
#define TRIES_OF_A_HOST 2 /* an address of each family, or both passes of prefer-standby */

static const char *option_of(const PQconninfoOption *options, const char *keyword)
{
    for (; options && options->keyword; options++)
        if (!strcmp(options->keyword, keyword) && options->val)
            return options->val;
    return "";
}

static int64_t count_hosts(const PQconninfoOption *options)
{
    const char *addresses = option_of(options, "hostaddr");
    int64_t count = 1;
    for (const char *at = *addresses ? addresses : option_of(options, "host"); *at; at++)
        count += *at == ',';
    return count;
}

static int64_t time_for_all_hosts(const PQconninfoOption *options, int64_t timeout_s)
{
    int64_t own_s = strtol(option_of(options, "connect_timeout"), NULL, 10);
    int64_t each_s = own_s > 0 && own_s < INT16_MAX ? own_s : timeout_s;
    int64_t hosts = count_hosts(options);
    each_s = each_s < LEAST_TIMEOUT_S ? LEAST_TIMEOUT_S : each_s;
    return hosts * TRIES_OF_A_HOST * each_s * SB_SECOND + LOOK_UP_NS;
}

static enum server_role role_of(const PQconninfoOption *options)
{
    static const char *const names[ROLE_COUNT] = {"any", "read-write", "read-only", "primary",
                                                  "standby"};
    for (enum server_role role = 0; role < ROLE_COUNT; role++)
        if (!strcmp(option_of(options, "target_session_attrs"), names[role]))
            return role;
    return ROLE_ANY;
}

static int64_t timeout_s_of(const struct connector_request *request)
{
    return (request->timeout_ns + SB_SECOND - 1) / SB_SECOND;
}

/* Our defaults go in the environment, where they yield to everything that the user has said. */
void postgres_set_defaults(const struct connector_request *request)
{
    char seconds[24];
    snprintf(seconds, sizeof(seconds), "%lld", (long long)timeout_s_of(request));
    setenv("PGCONNECT_TIMEOUT", seconds, false);
    setenv("PGGSSENCMODE", "disable", false);
    PQsetSSLKeyPassHook_OpenSSL(PQdefaultSSLKeyPassHook_OpenSSL); /* never a prompt */
}

static PGconn *begin(const struct connector_request *request)
{
    const char *keywords[] = {"fallback_application_name",
                              "dbname",
                              "password",
                              "sslrootcert",
                              "sslcert",
                              "sslkey",
                              "sslpassword",
                              NULL};
    const char *values[] = {
        "slotbag",          request->target,   request->password,     request->ca_file,
        request->cert_file, request->key_file, request->key_password, NULL};
    return PQconnectStartParams(keywords, values, true);
}

/* libpq has no TLS on a Unix socket, which is also what an empty host means. */
static bool may_use_tls(const PQconninfoOption *options)
{
    const char *host = option_of(options, "host");
    return strcmp(option_of(options, "sslmode"), "disable") != 0 &&
           (*option_of(options, "hostaddr") || count_hosts(options) > 1 || !strchr("/@", *host));
}

static bool names_file(const char *keyword, const char *value)
{
    bool is_system_store = !strcmp(keyword, "sslrootcert") && !strcmp(value, "system") &&
                           PQlibVersion() >= FIRST_WITH_SYSTEM_STORE;
    bool is_engine = !strcmp(keyword, "sslkey") && strchr(value, ':');
    bool is_default = !strncmp(value, NO_TLS_FILES, strlen(NO_TLS_FILES));
    return *value && !is_default && !is_system_store && !is_engine;
}

/* libpq goes on without a file that it cannot find, or a CRL that it cannot parse. */
static int check_tls_files(const PQconninfoOption *options, struct sb_error *failure)
{
    static const char *const keywords[] = {"sslrootcert", "sslcrl", "sslcrldir", "sslcert",
                                           "sslkey"};
    for (size_t i = 0; i < SB_LENGTH(keywords); i++) {
        const char *path = option_of(options, keywords[i]);
        if (!names_file(keywords[i], path))
            continue;
        if (access(path, strcmp(keywords[i], "sslcrldir") ? R_OK : X_OK) < 0)
            return sb_fail_errno(failure, "%s: the connector cannot read %.200s", keywords[i],
                                 path);
        if (!strcmp(keywords[i], "sslcrl") && !tls_can_load(path))
            return sb_fail(failure, -EINVAL, "sslcrl: cannot use %.200s: %s", path, tls_failure());
    }
    return 0;
}

/* One line, without libpq's hints and repeats. If it is too long, the last attempts are kept. */
static void describe_failure(const PGconn *connection, struct sb_error *failure)
{
    SB_AUTO_FREE char *lines = strdup(PQerrorMessage(connection));
    char *text = failure->text;
    char *rest = lines;
    for (const char *line = NULL; (line = strsep(&rest, "\n"));) {
        if (!*line || *line == '\t' || strstr(text, line))
            continue;
        size_t used = strlen(text) + strlen(line) + 2 < sizeof(failure->text) ? strlen(text) : 0;
        snprintf(text + used, sizeof(failure->text) - used, "%s%s", used ? "; " : "", line);
    }
}

static bool add_parameter(struct postgres_session *session, const char *name, const char *value)
{
    char *end = session->parameters + session->parameters_length;
    for (const char *at = session->parameters; at < end; at += strlen(at) + 1) {
        if (!strcmp(at, name))
            return true;
        at += strlen(at) + 1;
    }
    size_t size = strlen(name) + 1 + strlen(value) + 1;
    if (size >= sizeof(session->parameters) - session->parameters_length)
        return false;
    stpcpy(stpcpy(end, name) + 1, value);
    session->parameters_length += (uint32_t)size;
    return true;
}

/* The trace has those of the servers that were turned down too, so it supplies only the names. */
static bool note_parameters(PGconn *connection, const char *trace, struct postgres_session *session)
{
    static const char mark[] = "\tParameterStatus\t \"";
    for (const char *at = trace; (at = strstr(at, mark));) {
        at += strlen(mark);
        char name[128];
        snprintf(name, sizeof(name), "%.*s", (int)strcspn(at, "\""), at);
        const char *value = PQparameterStatus(connection, name);
        if (value && !add_parameter(session, name, value))
            return false;
    }
    return session->parameters_length &&
           add_parameter(session, "slotbag.user", PQuser(connection)) &&
           add_parameter(session, "slotbag.dbname", PQdb(connection)) &&
           add_parameter(session, "slotbag.host", PQhost(connection)) &&
           add_parameter(session, "slotbag.port", PQport(connection)) &&
           add_parameter(session, "slotbag.tls", PQsslInUse(connection) ? "on" : "off");
}

/* From release 18 the secret is in quotes, with \xNN for each byte that cannot be printed. */
static bool read_quoted_secret(const char *text, struct backend_key *key)
{
    while (*text && strncmp(text, "'\n", 2) != 0 && key->secret_length < sizeof(key->secret)) {
        bool is_escape = !strncmp(text, "\\x", 2) && strspn(text + 2, "0123456789abcdef") >= 2;
        int byte = is_escape ? (int)strtol((char[]){text[2], text[3], '\0'}, NULL, 16) : *text;
        is_escape &= !isprint(byte);
        key->secret[key->secret_length++] = (char)(is_escape ? byte : *text);
        text += is_escape ? 4 : 1;
    }
    return *text == '\'';
}

static bool note_key(const PGconn *connection, const char *trace, struct backend_key *key)
{
    key->pid = (uint32_t)PQbackendPID(connection);
    char mark[48];
    snprintf(mark, sizeof(mark), "\tBackendKeyData\t %d ", PQbackendPID(connection));
    const char *secret = NULL;
    for (const char *at = trace; (at = strstr(at, mark));)
        secret = at += strlen(mark);
    if (!secret)
        return !key->pid; /* some proxies send none */
    if (*secret == '\'')
        return read_quoted_secret(secret + 1, key);
    uint32_t number = htonl((uint32_t)strtoll(secret, NULL, 10));
    memcpy(key->secret, &number, sizeof(number));
    key->secret_length = sizeof(number);
    return true;
}

/* A server in a container knows its Unix socket by another path than we do. */
static bool note_address(const PGconn *connection, struct backend_key *key)
{
    socklen_t length = sizeof(key->address);
    if (getpeername(PQsocket(connection), &key->address.any, &length) < 0)
        return false;
    if (key->address.any.sa_family == AF_UNIX && *PQhost(connection) == '/') {
        snprintf(key->address.local.sun_path, sizeof(key->address.local.sun_path), "%s/.s.PGSQL.%s",
                 PQhost(connection), PQport(connection));
        length = sizeof(key->address.local);
    }
    key->address_length = length;
    return true;
}

static int note_session(PGconn *connection, const char *trace, struct link *link,
                        struct connector_reply *reply)
{
    struct sb_error *failure = &reply->failure;
    link->socket = PQsocket(connection);
    link->tls = PQsslStruct(connection, "OpenSSL");
    if (PQgssEncInUse(connection) || (PQsslInUse(connection) && !link->tls))
        return sb_fail(failure, -ENOTSUP,
                       "only OpenSSL's encryption can be relayed; use gssencmode=disable");
    if (!note_address(connection, &reply->session.key))
        return sb_fail_errno(failure, "the server closed the connection after the login");
    if (!note_parameters(connection, trace, &reply->session) ||
        !note_key(connection, trace, &reply->session.key))
        return sb_fail(failure, -EPROTO,
                       "cannot record the server's parameters and cancel key with libpq %d",
                       PQlibVersion());
    return 0;
}

/* libpq would say goodbye on a plain socket, which is the daemon's now. */
static void release(struct link *link)
{
    if (!link->tls && link->socket >= 0)
        dup3(STDOUT_FILENO, link->socket, O_CLOEXEC);
    PQfinish(link->owner);
}

/* False if the daemon no longer waits. */
static bool ask_for_time(int replies, int64_t needs_ns)
{
    struct connector_reply reply = {.outcome = CONNECTOR_NEEDS_TIME, .needs_ns = needs_ns};
    return connector_send(replies, &reply, sizeof(reply), (int[]){-1, -1});
}

struct tracing {
    const PGconn *connection;
    FILE *text;
    struct attempts *attempts;
};

/* libpq traces a message before it sends it, and in a blocking call nothing else shows a socket. */
static ssize_t on_trace(void *cookie, const char *bytes, size_t size)
{
    struct tracing *tracing = cookie;
    attempts_note(tracing->attempts, PQsocket(tracing->connection));
    return (ssize_t)fwrite(bytes, 1, size, tracing->text);
}

/*
 * Only libpq's blocking calls go on to the next host after a timeout, and of those only a reset can
 * be traced. The attempt that it abandons has not yet sent a byte. Gives the trace, or NULL.
 */
static char *reset_with_trace(PGconn *connection, struct attempts *attempts)
{
    char *trace = NULL;
    size_t size = 0;
    struct tracing tracing = {connection, open_memstream(&trace, &size), attempts};
    if (!tracing.text)
        return NULL;
    FILE *stream = fopencookie(&tracing, "w", (cookie_io_functions_t){.write = on_trace});
    if (stream) {
        setvbuf(stream, NULL, _IOLBF, 0);
        PQtrace(connection, stream);
        PQreset(connection);
        PQuntrace(connection);
        fclose(stream);
    }
    fclose(tracing.text);
    if (stream)
        return trace;
    free(trace);
    return NULL;
}

static int log_in(PGconn *connection, struct attempts *attempts, struct link *link,
                  struct connector_reply *reply)
{
    SB_AUTO_FREE char *trace = NULL;
    if (PQstatus(connection) != CONNECTION_BAD && !(trace = reset_with_trace(connection, attempts)))
        return sb_fail(&reply->failure, -ENOMEM, "the connector is out of memory");
    if (trace && PQstatus(connection) == CONNECTION_OK)
        return note_session(connection, trace, link, reply);
    describe_failure(connection, &reply->failure);
    return -ECONNREFUSED;
}

int postgres_log_in(const struct connector_request *request, int replies, struct link *link,
                    struct connector_reply *reply, int *unclosed)
{
    ask_for_time(replies, request->timeout_ns + LOOK_UP_NS);
    PGconn *connection = begin(request);
    *link = (struct link){.socket = -1, .owner = connection, .release = release};
    PQconninfoOption *options = PQconninfo(connection);
    if (!options)
        return sb_fail(&reply->failure, -ENOMEM, "the connector is out of memory");
    reply->session.role = role_of(options);
    reply->session.key.has_other_hosts = count_hosts(options) > 1;
    int rc = may_use_tls(options) ? check_tls_files(options, &reply->failure) : 0;
    if (rc == 0 && !ask_for_time(replies, time_for_all_hosts(options, timeout_s_of(request))))
        rc = sb_fail(&reply->failure, -ECANCELED, "the daemon gave up before the login began");
    PQconninfoFree(options);
    if (rc < 0)
        return rc;
    struct attempts attempts = {0};
    rc = log_in(connection, &attempts, link, reply);
    SB_AUTO_CLOSE int socket = attempts_end(&attempts);
    /* A hung server must not keep the pool from a host that takes over. */
    if (rc < 0 && !reply->session.key.has_other_hosts)
        *unclosed = sb_take_fd(&socket);
    return rc;
}
