/*
 * The daemon has one thread, and deaths must not wait for scrapes. So the server never blocks and
 * rests after each turn, and requests are answered one at a time, with a rest after each that is in
 * proportion to its cost.
 */
#include "daemon/api/http.h"

#include <string.h>

#include "common/cleanup.h"
#include "daemon/api/http_library.h"
#include "daemon/api/metrics.h"
#include "daemon/os/log.h"
#include "daemon/os/tcp.h"

#define MOST_CLIENTS 32u
#define SILENCE_SECONDS 10u
#define GRACE_NS (500 * SB_MS) /* all that a client gets while there is no room for others */
#define TURN_REST_NS SB_MS
#define REST_PER_WORK 9
#define LONGEST_REST_NS SB_SECOND

struct client {
    struct MHD_Connection *connection;
    int socket;
    enum {
        ASKING,
        IN_LINE,
        HAD_ITS_TURN,
    } stage;
    int64_t since_ns; /* it came, or had its turn */
    TAILQ_ENTRY(client) link;
};

static void on_events(struct watcher *watcher);
static void take_turn(struct timer *timer);
static void watch_again(struct timer *timer);
static void answer_next(struct timer *timer);
static void evict_slow_clients(struct timer *timer);

static struct MHD_Daemon *server;
static struct watcher events = {.fd = -1, .on_ready = on_events};
static struct timer turn = {.on_time = take_turn};
static struct timer resting = {.on_time = watch_again};
static struct timer answering = {.on_time = answer_next};
static struct timer evicting = {.on_time = evict_slow_clients};
static TAILQ_HEAD(, client) clients = TAILQ_HEAD_INITIALIZER(clients); /* oldest first */
static uint32_t room;
static bool shows_all_counts;

static void take_turn(struct timer *timer)
{
    mhd.run(server);
    MHD_UNSIGNED_LONG_LONG due_ms = 0;
    if (mhd.get_timeout(server, &due_ms) == MHD_YES)
        timer_start(timer, (int64_t)due_ms * SB_MS + TURN_REST_NS);
}

static void on_events(struct watcher *watcher)
{
    loop_unwatch(watcher);
    take_turn(&turn);
    timer_start(&resting, TURN_REST_NS);
}

static void watch_again(struct timer *timer)
{
    if (loop_watch(&events) < 0)
        timer_start(timer, LONGEST_REST_NS);
}

/* Takes over the response, which may be NULL. One request a connection: none can hog the line. */
static enum MHD_Result respond(struct MHD_Connection *connection, unsigned status,
                               struct MHD_Response *response)
{
    if (!response)
        return MHD_NO;
    mhd.add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            "text/plain; version=0.0.4; charset=utf-8");
    mhd.add_response_header(response, MHD_HTTP_HEADER_CONNECTION, "close");
    mhd.add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
    enum MHD_Result result = mhd.queue_response(connection, status, response);
    mhd.destroy_response(response);
    return result;
}

static enum MHD_Result refuse(struct MHD_Connection *connection, unsigned status)
{
    static char words[] = "slotbagd serves only GET /metrics\n";
    return respond(connection, status,
                   mhd.create_response_from_buffer(strlen(words), words, MHD_RESPMEM_PERSISTENT));
}

static struct MHD_Response *metrics_for(int socket)
{
    const struct peer reader = {.socket = -1, .uid = tcp_peer_uid(socket), .gid = (gid_t)-1};
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return NULL;
    const struct viewer viewer = {.peer = &reader, .gets_all_counts = shows_all_counts};
    bool whole = metrics_write(out, &viewer) && !ferror(out);
    struct MHD_Response *response = NULL;
    if (fclose(out) == 0 && whole)
        response = mhd.create_response_from_buffer(size, text, MHD_RESPMEM_MUST_FREE);
    if (!response)
        free(text);
    return response;
}

static void release(struct client *client)
{
    client->stage = HAD_ITS_TURN;
    client->since_ns = sb_now_ns();
    mhd.resume_connection(client->connection);
}

static void answer_next(struct timer *timer)
{
    struct client *client = NULL;
    TAILQ_FOREACH (client, &clients, link)
        if (client->stage == IN_LINE)
            break;
    if (!client)
        return;
    int64_t began_ns = sb_now_ns();
    respond(client->connection, MHD_HTTP_OK, metrics_for(client->socket));
    release(client);
    int64_t rest_ns = (sb_now_ns() - began_ns) * REST_PER_WORK;
    timer_start(timer, rest_ns < LONGEST_REST_NS ? rest_ns : LONGEST_REST_NS);
    timer_start(&turn, 0);
}

static enum MHD_Result on_request(void *unused, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *upload,
                                  size_t *upload_size, void **request)
{
    (void)unused, (void)version, (void)upload, (void)upload_size, (void)request;
    struct client *client =
        mhd.get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (!client || client->stage != ASKING)
        return MHD_NO;
    if (strcmp(path, "/metrics") != 0)
        return refuse(connection, MHD_HTTP_NOT_FOUND);
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return refuse(connection, MHD_HTTP_METHOD_NOT_ALLOWED);
    client->stage = IN_LINE;
    mhd.suspend_connection(connection);
    if (!answering.pending)
        timer_start(&answering, TURN_REST_NS); /* after the reclaims that are due */
    return MHD_YES;
}

/* A client that sends or reads a byte now and then never times out, and must not keep others out.
 */
static void evict_slow_clients(struct timer *timer)
{
    int64_t now = sb_now_ns();
    take_turn(&turn); /* the delay may have been ours */
    if (room)
        return;
    struct client *client = NULL;
    TAILQ_FOREACH (client, &clients, link)
        if (client->stage != IN_LINE && now - client->since_ns >= GRACE_NS)
            shutdown(client->socket, SHUT_RDWR);
    timer_start(timer, GRACE_NS / 4);
}

static void on_connection(void *unused, struct MHD_Connection *connection, void **context,
                          enum MHD_ConnectionNotificationCode event)
{
    (void)unused;
    struct client *client = *context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        if (client)
            TAILQ_REMOVE(&clients, client, link);
        free(client);
        room++;
        return;
    }
    if (--room == 0)
        timer_start(&evicting, GRACE_NS / 4);
    *context = client = malloc(sizeof(*client));
    if (!client)
        return;
    *client = (struct client){
        .connection = connection,
        .since_ns = sb_now_ns(),
        .socket =
            mhd.get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd};
    TAILQ_INSERT_TAIL(&clients, client, link);
}

int http_open(const char *address, bool is_public, struct sb_error *error)
{
    int rc = mhd_load(error);
    if (rc < 0)
        return rc;
    int listener = tcp_listen(address, error);
    if (listener < 0)
        return sb_fail(error, listener, "--metrics: %s", error->text);
    struct tcp_name name = tcp_name(listener);
    shows_all_counts = is_public;
    room = sb_min(MOST_CLIENTS, descriptors_connection_limit() / 2);
    server = mhd.start_daemon(MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME, 0, NULL, NULL, on_request,
                              NULL, MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_CONNECTION_LIMIT,
                              room, MHD_OPTION_CONNECTION_TIMEOUT, SILENCE_SECONDS,
                              MHD_OPTION_NOTIFY_CONNECTION, on_connection, NULL, MHD_OPTION_END);
    if (!server)
        return sb_fail(error, -EIO, "--metrics: cannot start the HTTP server");
    events.fd = mhd.get_daemon_info(server, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    watch_again(&resting);
    log_line("metrics are at http://%s/metrics, with %s", name.text,
             is_public ? "the counts of all pools" : "the pools that the reader's user may see");
    return 0;
}

void http_close(void)
{
    if (!server)
        return;
    loop_unwatch(&events);
    timer_stop(&turn);
    timer_stop(&resting);
    timer_stop(&answering);
    timer_stop(&evicting);
    struct client *client = NULL;
    TAILQ_FOREACH (client, &clients, link)
        if (client->stage == IN_LINE)
            release(client);
    mhd.stop_daemon(server);
    server = NULL;
}
