/* Serving /metrics over HTTP: addresses, bad readers, and what outsiders may see. */
#include <arpa/inet.h>
#include <signal.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/metrics.h"
#include "tests/support/tools.h"

#define ANSWER_SIZE (1 << 16)

static const struct user stranger = {60001, 60001, 0};
static const char *address;
static const char *further_option;
static int port;

static void exec_with_metrics(void)
{
    execl(built("bin/slotbagd"), "slotbagd", getenv("SLOTBAG_DIR") ? "--metrics" : "--system",
          getenv("SLOTBAG_DIR") ? address : "--metrics=0", further_option, NULL);
}

static pid_t serve(const char *at, const char *option)
{
    address = at;
    further_option = option;
    size_t earlier = strlen(launch_log());
    pid_t daemon = launch_daemon(exec_with_metrics);
    const char *end = strstr(launch_log() + earlier, "/metrics");
    assert_non_null(end);
    while (end[-1] != ':')
        end--;
    port = (int)strtol(end, NULL, 10);
    return daemon;
}

static int dial(int to_port, const char *request)
{
    struct sockaddr_in server = {.sin_family = AF_INET,
                                 .sin_port = htons((uint16_t)to_port),
                                 .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct timeval deadline = {.tv_sec = DEADLINE_MS / 1000};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &deadline, sizeof(deadline));
    assert_int_equal(connect(fd, (struct sockaddr *)&server, sizeof(server)), 0);
    send(fd, request, strlen(request), MSG_NOSIGNAL);
    return fd;
}

static char *answer_on(int fd)
{
    static char answer[ANSWER_SIZE];
    size_t used = 0;
    for (ssize_t length = 0;
         (length = TEMP_FAILURE_RETRY(read(fd, answer + used, sizeof(answer) - 1 - used))) > 0;)
        used += (size_t)length;
    close(fd);
    return format("%.*s", (int)used, answer);
}

static char *get(int from_port, const char *path)
{
    return answer_on(dial(from_port, format("GET %s HTTP/1.0\r\n\r\n", path)));
}

static char *scrape(void)
{
    char *answer = get(port, "/metrics");
    ASSERT_CONTAINS(answer, " 200 OK\r\n");
    ASSERT_CONTAINS(answer, "Content-Type: text/plain; version=0.0.4");
    return strstr(answer, "\r\n\r\n") + 4;
}

static size_t tcp_sockets_of(pid_t pid)
{
    const char *table = format("%s%s", read_file("/proc/net/tcp"), read_file("/proc/net/tcp6"));
    size_t count = 0;
    for (int fd = 0; fd < 256; fd++) {
        char target[64] = "";
        if (readlink(format("/proc/%d/fd/%d", pid, fd), target, sizeof(target) - 1) > 0 &&
            !strncmp(target, "socket:[", 8))
            count += strstr(table, format(" %ld ", strtol(target + 8, NULL, 10))) != NULL;
    }
    return count;
}

static void test_http_is_off_unless_asked_and_then_on_loopback(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    pid_t plain = daemon_pid();
    assert_int_equal(tcp_sockets_of(plain), 0);
    kill_process(plain);

    pid_t daemon = serve("0", NULL);
    EXPECT_LOG("metrics are at http://127.0.0.1:%d/metrics", port);
    EVENTUALLY(tcp_sockets_of(daemon) == 1);
    const char *printed = metrics();
    assert_string_equal(scrape(), printed);
    ASSERT_CONTAINS(get(port, "/"), " 404 ");
    ASSERT_CONTAINS(answer_on(dial(port, "DELETE /metrics HTTP/1.0\r\n\r\n")), " 405 ");
    char *head = answer_on(dial(port, "HEAD /metrics HTTP/1.0\r\n\r\n"));
    ASSERT_CONTAINS(head, " 200 ");
    assert_null(strstr(head, "slotbag_"));

    kill_process(daemon);
    serve(format("127.0.0.1:%d", port), NULL);
    ASSERT_SAMPLE(scrape(), "slots_limit", "", 2);
}

static void test_the_http_library_is_needed_only_for_metrics(void **state)
{
    (void)state;
    write_file(sandbox_path("libmicrohttpd.so.12"), "not a library");
    const char *first = format("LD_LIBRARY_PATH=%s", sandbox_root());
    EXPECT_REFUSED(RUN("env", first, built("bin/slotbagd"), "--metrics=0"), "libmicrohttpd12");
    succeeded(RUN("env", first, built("bin/slotbagd"), "--detach"));
}

static void test_a_bad_address_is_refused_in_words(void **state)
{
    (void)state;
    static const char *const bad[] = {"", "http", "65536", ":9000", "127.0.0.1:", "[]:1", "-1"};
    for (size_t i = 0; i < SB_LENGTH(bad); i++) {
        struct result result = RUN(built("bin/slotbagd"), "--metrics", bad[i]);
        assert_int_equal(result.status, 1);
        ASSERT_CONTAINS(result.err, "is not PORT, HOST:PORT or [IPV6]:PORT");
    }
    serve("0", NULL);
    struct result second =
        RUN(built("bin/slotbagd"), "--dir", sandbox_path("other"), "--metrics", format("%d", port));
    assert_int_equal(second.status, 1);
    ASSERT_CONTAINS(second.err, "Address already in use");
}

static void test_slow_and_broken_readers_hold_up_nobody(void **state)
{
    (void)state;
    pid_t daemon = serve("0", NULL);
    CREATE("p", "slots=1");
    const char *const requests[] = {"",
                                    "GET /metr",
                                    "GET /metrics HTTP/1.1\r\nHost: x\r\n",
                                    "GET /metrics HTTP/1.0\r\n\r\n", /* and never reads */
                                    "POST /metrics HTTP/1.1\r\nContent-Length: 999999999\r\n\r\nx",
                                    "\x16\x03\x01\xff\r\n\r\n",
                                    format("GET /%070000d HTTP/1.1\r\n\r\n", 0)};
    int readers[70];
    for (size_t i = 0; i < SB_LENGTH(readers); i++)
        readers[i] = dial(port, requests[i % SB_LENGTH(requests)]);
    assert_reclaims("p");
    ASSERT_SAMPLE(scrape(), "borrows_total", "", 2);
    assert_in_range(tcp_sockets_of(daemon), 1, 33);

    /* It stops cleanly with some in every stage. */
    for (size_t i = 0; i < SB_LENGTH(readers); i += 2) {
        close(readers[i]);
        readers[i] = dial(port, requests[3]);
    }
    kill(daemon, SIGTERM);
    assert_int_equal(await_exit(daemon), 0);
    for (size_t i = 0; i < SB_LENGTH(readers); i++)
        close(readers[i]);
}

static void test_scrapes_that_come_together_are_all_answered(void **state)
{
    (void)state;
    serve("0", NULL);
    CREATE("p", "slots=1");
    int readers[100];
    for (size_t i = 0; i < SB_LENGTH(readers); i++)
        readers[i] = dial(port, "GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n");
    for (size_t i = 0; i < SB_LENGTH(readers); i++)
        ASSERT_SAMPLE(answer_on(readers[i]), "slots_limit", "", 1);
}

static int step_scrape(struct child_state *state, long into)
{
    (void)state;
    return snprintf((char *)into, ANSWER_SIZE, "%s", scrape());
}

static char *scrape_as_stranger(void)
{
    char *text = shared_memory(ANSWER_SIZE);
    EXPECT_STEP(child_as(&stranger), step_scrape, text);
    return text;
}

static void create_system_pools(void)
{
    setenv("SLOTBAG_DIR", "/run/slotbag", true);
    CREATE("secret", "slots=1");
    CREATE("open", "slots=1", "mode=644");
    CREATE("theirs", "slots=1", "user=60001");
    unsetenv("SLOTBAG_DIR");
}

static void test_an_outsider_learns_nothing_of_a_private_pool(void **state)
{
    (void)state;
    private_host();
    serve("0", NULL);
    create_system_pools();
    const char *texts[] = {succeeded(SLOTBAG_AS(&stranger, "metrics")).out, scrape_as_stranger()};
    for (size_t i = 0; i < SB_LENGTH(texts); i++) {
        assert_null(strstr(texts[i], "secret"));
        ASSERT_CONTAINS(texts[i], "pool=\"open\"");
        ASSERT_CONTAINS(texts[i], "pool=\"theirs\"");
        ASSERT_CONTAINS(texts[i], "slotbag_pools{daemon=\"system\"} 2\n");
    }
    ASSERT_CONTAINS(scrape(), "pool=\"secret\"");
}

static void test_public_metrics_have_counts_but_no_names(void **state)
{
    (void)state;
    private_host();
    serve("0", "--metrics-public");
    create_system_pools();
    EXPECT_STEP(holder("secret", 1), step_rename, "hush");
    EVENTUALLY(strstr(metrics(), "comm=\"hush\""));
    const char *text = scrape_as_stranger();
    ASSERT_CONTAINS(text, "slotbag_slots{daemon=\"system\",pool=\"secret\",state=\"held\"} 1\n");
    assert_null(strstr(text, "hush"));
    assert_null(strstr(succeeded(SLOTBAG_AS(&stranger, "metrics")).out, "secret"));
}

static void test_two_daemons_make_one_text(void **state)
{
    (void)state;
    private_host();
    succeeded(SLOTBAG_AS(&stranger, "create", "open", "--slots", "5"));
    launch_daemon(NULL);
    create_system_pools();
    const char *text = succeeded(SLOTBAG_AS(&stranger, "metrics")).out;
    ASSERT_CONTAINS(text, "# TYPE slotbag_slots_limit gauge\n"
                          "slotbag_slots_limit{daemon=\"user\",pool=\"open\"} 5\n"
                          "slotbag_slots_limit{daemon=\"system\",pool=\"open\"} 1\n");
    promtool_accepts(text);
}

static void test_prometheus_scrapes_the_daemon(void **state)
{
    (void)state;
    require_tool("prometheus");
    serve("0", NULL);
    CREATE("p", "slots=5");
    holder("p", 3);
    const char *config = sandbox_path("prometheus.yml");
    write_file(config, format("scrape_configs:\n"
                              "  - job_name: slotbag\n"
                              "    scrape_interval: 1s\n"
                              "    static_configs: [{targets: ['127.0.0.1:%d']}]\n",
                              port));
    struct program prometheus = START("prometheus", "--config.file", config, "--storage.tsdb.path",
                                      sandbox_path("tsdb"), "--web.listen-address=127.0.0.1:0");
    const char *listening = "address=127.0.0.1:";
    const char *log = NULL;
    EVENTUALLY((log = strstr(read_file(prometheus.err_path), "\"Listening on\"")) &&
               strchr(log, '\n'));
    int its_port = (int)strtol(strstr(log, listening) + strlen(listening), NULL, 10);
    const char *answer = NULL;
    EVENTUALLY(
        usleep(50000) == 0 &&
        strstr(answer = get(its_port, "/api/v1/query?query=slotbag_slots%7Bstate=%22held%22%7D"),
               "\"pool\":\"p\""));
    ASSERT_CONTAINS(answer, ",\"3\"]");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_http_is_off_unless_asked_and_then_on_loopback),
        TEST(test_the_http_library_is_needed_only_for_metrics),
        TEST(test_a_bad_address_is_refused_in_words),
        TEST(test_slow_and_broken_readers_hold_up_nobody),
        TEST(test_scrapes_that_come_together_are_all_answered),
        TEST(test_an_outsider_learns_nothing_of_a_private_pool),
        TEST(test_public_metrics_have_counts_but_no_names),
        TEST(test_two_daemons_make_one_text),
        TEST(test_prometheus_scrapes_the_daemon),
    };
    return RUN_ONCE(tests);
}
