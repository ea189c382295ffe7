/* TLS: what is verified, and that a relayed connection behaves as a direct one does. */
#include <openssl/ssl.h>
#include <poll.h>
#include <signal.h>
#include <sys/stat.h>

#include "tests/support/certificates.h"
#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/threads.h"

#define LARGE (24 << 20) /* more than all the buffers on the way */

static struct certificate ca;
static struct certificate servers_own;
static struct mock *counts;

/* Echoes, sends a ticket and new keys before each echo of "keys", and says "bye" after our half. */
static void *serve_tls(void *tls)
{
    char bytes[16384];
    int got = SSL_accept(tls);
    while (got > 0 && (got = SSL_read(tls, bytes, sizeof(bytes))) > 0) {
        if (got == 4 && !memcmp(bytes, "keys", 4)) {
            SSL_new_session_ticket(tls);
            SSL_do_handshake(tls);
            SSL_key_update(tls, SSL_KEY_UPDATE_REQUESTED);
            SSL_do_handshake(tls);
            counts->requests++;
        } else {
            SSL_write(tls, bytes, got);
        }
    }
    if (SSL_get_shutdown(tls) & SSL_RECEIVED_SHUTDOWN) {
        SSL_write(tls, "bye", 3);
        SSL_shutdown(tls);
    }
    counts->lingering++;
    while (counts->lingers)
        usleep(1000);
    counts->lingering--;
    counts->live--;
    close(SSL_get_fd(tls));
    return NULL;
}

static _Noreturn void accept_tls(int listener, bool wants_certificate)
{
    signal(SIGPIPE, SIG_IGN);
    SSL_CTX *context = SSL_CTX_new(TLS_server_method());
    SSL_CTX_use_certificate_chain_file(context, servers_own.file);
    SSL_CTX_use_PrivateKey_file(context, servers_own.key, SSL_FILETYPE_PEM);
    SSL_CTX_load_verify_file(context, ca.file);
    if (wants_certificate)
        SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    for (int fd = 0; (fd = accept(listener, NULL, NULL)) >= 0;) {
        counts->accepted++;
        int live = ++counts->live;
        counts->most_live = live > counts->most_live ? live : counts->most_live;
        SSL *tls = SSL_new(context);
        SSL_set_fd(tls, fd);
        pthread_detach(thread_running(serve_tls, tls));
    }
    _exit(1);
}

static void make_certificates(const char *host)
{
    ca = make_certificate("ca", NULL);
    servers_own = make_certificate(host, &ca);
    pool_server = reserve_address(AF_INET);
}

static void start_tls_server(bool wants_certificate)
{
    counts = shared_memory(sizeof(*counts));
    SB_AUTO_CLOSE int listener = listen_at(&pool_server);
    if (fork_child() == 0)
        accept_tls(listener, wants_certificate);
}

static char *at_host(const char *host)
{
    return format("connect=tls://%s:%u", host, pool_server.port);
}

static char *trusting(struct certificate issuer)
{
    return format("tls_ca_file=%s", issuer.file);
}

static struct slotbag *relayed_pool(void)
{
    make_certificates("localhost");
    start_tls_server(false);
    CREATE("p", "slots=1", at_host("localhost"), trusting(ca), PATIENT);
    return open_pool("p");
}

/* What borrowing from a new pool with these settings gives: "" or an error. */
static const char *try_settings(const char *const settings[])
{
    static unsigned serial;
    const char *name = format("p%u", ++serial);
    ASSERT_OK(slotbag_create(name, settings));
    struct slotbag_lease lease;
    if (slotbag_borrow(open_pool(name), DEADLINE_MS, &lease) < 0)
        return format("%s", slotbag_errmsg());
    return echoes(lease.fd) ? "" : "no echo";
}

#define TRY(...)                                                                                   \
    try_settings((const char *const[]){"slots=1", "fail_fast=yes", PATIENT, __VA_ARGS__, NULL})

static void test_the_issuer_and_the_name_are_verified_unless_that_is_turned_off(void **state)
{
    (void)state;
    make_certificates("localhost");
    start_tls_server(false);
    const char *other = trusting(make_certificate("other-ca", NULL));
    assert_string_equal(TRY(at_host("localhost"), trusting(ca)), "");
    ASSERT_CONTAINS(TRY(at_host("localhost")), "was not accepted: self-signed");
    ASSERT_CONTAINS(TRY(at_host("127.0.0.1"), trusting(ca)), "IP address mismatch");
    assert_string_equal(TRY(at_host("127.0.0.1"), trusting(ca), "tls_check_host=no"), "");
    ASSERT_CONTAINS(TRY(at_host("127.0.0.1"), other, "tls_check_host=no"), "was not accepted");
    assert_string_equal(TRY(at_host("127.0.0.1"), "tls_verify=no"), "");
    ASSERT_CONTAINS(TRY(at_host("localhost"), format("tls_ca_file=%s", sandbox_path("none"))),
                    "none: No such file");

    setenv("SSL_CERT_FILE", ca.file, true);
    const char *by_default = TRY(at_host("localhost"));
    const char *overridden = TRY(at_host("localhost"), other);
    unsetenv("SSL_CERT_FILE");
    assert_string_equal(by_default, "");
    ASSERT_CONTAINS(overridden, "was not accepted");
}

static void test_a_certificate_for_another_name_is_refused(void **state)
{
    (void)state;
    make_certificates("elsewhere.example");
    start_tls_server(false);
    ASSERT_CONTAINS(TRY(at_host("localhost"), trusting(ca)), "hostname mismatch");
}

static void test_a_client_certificate_is_sent_and_its_lack_explained(void **state)
{
    (void)state;
    make_certificates("localhost");
    start_tls_server(true);
    struct certificate client = make_certificate("client", &ca);
    const char *locked = sandbox_path("locked.key");
    succeeded(RUN("openssl", "pkey", "-in", client.key, "-aes128", "-passout", "pass:sesame",
                  "-out", locked));
    const char *file = format("tls_cert_file=%s", client.file);
    const char *key = format("tls_key_file=%s", locked);
    assert_string_equal(
        TRY(at_host("localhost"), trusting(ca), file, key, "tls_key_password=sesame"), "");
    ASSERT_CONTAINS(TRY(at_host("localhost"), trusting(ca), file, key), "tls_key_file: cannot use");
    ASSERT_CONTAINS(TRY(at_host("localhost"), trusting(ca)), "asks for a tls_cert_file");
}

static void test_a_server_that_does_not_speak_tls_is_explained(void **state)
{
    (void)state;
    struct mock *mock = mock_server("", "-ERR what is this?\r\n");
    ASSERT_CONTAINS(TRY(at_host("127.0.0.1"), "tls_verify=no"), "TLS handshake with 127.0.0.1");
    *mock->reply = '\0';
    CREATE("p", "slots=1", at_host("127.0.0.1"), "tls_verify=no", "connect_timeout=50ms");
    expect_timeout_for(open_pool("p"), "the server did not answer within 50ms");
}

static void test_the_server_answers_after_our_half_has_ended(void **state)
{
    (void)state;
    int fd = borrowed(relayed_pool()).fd;
    assert_true(send_text(fd, "last "));
    assert_int_equal(shutdown(fd, SHUT_WR), 0);
    char all[16] = "";
    assert_int_equal(recv(fd, all, sizeof(all), MSG_WAITALL), 8);
    assert_string_equal(all, "last bye");
    EVENTUALLY(!child_of(daemon_pid(), 0));
}

static void test_a_large_transfer_is_held_back_and_arrives_whole(void **state)
{
    (void)state;
    int fd = borrowed(relayed_pool()).fd;
    SB_AUTO_FREE uint32_t *out = malloc(LARGE);
    SB_AUTO_FREE char *in = malloc(LARGE);
    assert_true(out && in);
    for (uint32_t i = 0; i < LARGE / sizeof(*out); i++)
        out[i] = i;
    size_t sent = 0;
    bool was_held_back = false;
    for (size_t received = 0; received < LARGE;) {
        struct pollfd ready = {fd, (short)((sent < LARGE ? POLLOUT : 0) | was_held_back * POLLIN),
                               0};
        if (!was_held_back && poll(&ready, 1, 50) == 0) {
            was_held_back = true;
            assert_in_range(sent, 1, LARGE - 1);
            continue;
        }
        assert_int_equal(poll(&ready, 1, DEADLINE_MS), 1);
        assert_false(ready.revents & POLLHUP);
        if (ready.revents & POLLOUT)
            sent += (size_t)send(fd, (char *)out + sent, LARGE - sent, MSG_DONTWAIT);
        if (ready.revents & POLLIN)
            received += (size_t)recv(fd, in + received, LARGE - received, 0);
    }
    assert_true(!memcmp(in, out, LARGE));
}

static void test_one_connector_relays_for_a_pool_and_no_connection_holds_up_another(void **state)
{
    (void)state;
    struct slotbag *pool = relayed_pool();
    succeeded(SLOTBAG("set", "p", "--slots", "3"));
    int clogged = borrowed(pool).fd;
    static char bytes[1 << 16];
    while (poll(&(struct pollfd){.fd = clogged, .events = POLLOUT}, 1, 50))
        assert_true(send(clogged, bytes, sizeof(bytes), MSG_DONTWAIT) > 0);
    pid_t connector = child_of(daemon_pid(), 0);
    for (int round = 0; round < 4; round++) {
        struct slotbag_lease lease = borrowed(pool);
        assert_true(echoes(lease.fd));
        ASSERT_OK(slotbag_discard(pool, &lease));
    }
    assert_int_equal(child_of(daemon_pid(), 0), connector);
    assert_int_equal(child_of(daemon_pid(), 1), 0);
}

static void test_late_tickets_and_new_keys_are_not_seen_by_members(void **state)
{
    (void)state;
    struct slotbag *pool = relayed_pool();
    for (int round = 1; round <= 3; round++) {
        struct slotbag_lease lease = borrowed(pool);
        assert_int_equal(!!(lease.flags & SLOTBAG_FRESH), round == 1);
        assert_true(echoes(lease.fd) && send_text(lease.fd, "keys"));
        EVENTUALLY(counts->requests == round);
        ASSERT_OK(slotbag_return(pool, &lease));
    }
}

/* The server has seen the connection's end, and has not yet closed it. */
static void assert_slot_waits_for_server(struct slotbag *pool)
{
    EVENTUALLY(counts->lingering);
    struct slotbag_lease lease;
    assert_int_equal(slotbag_borrow(pool, 50, &lease), -ETIMEDOUT);
    counts->lingers = false;
    lease = borrowed(pool);
    assert_true(echoes(lease.fd));
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_int_equal(counts->most_live, 1);
    counts->lingers = true;
}

static void test_the_server_never_counts_more_than_the_slots(void **state)
{
    (void)state;
    struct slotbag *pool = relayed_pool();
    counts->lingers = true;
    kill_process(holder("p", 1).pid);
    assert_slot_waits_for_server(pool);

    kill_process(child_of(daemon_pid(), 0));
    struct slotbag_lease lease;
    assert_int_equal(slotbag_borrow(pool, 0, &lease), -EAGAIN);
    assert_slot_waits_for_server(pool);

    lease = borrowed(pool);
    restart_daemon();
    assert_true(echoes(lease.fd));
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_slot_waits_for_server(pool);
    counts->lingers = false;
}

static void test_a_stopped_connector_does_not_keep_its_slot(void **state)
{
    (void)state;
    struct slotbag *pool = relayed_pool();
    struct slotbag_lease lease = borrowed(pool);
    pid_t connector = child_of(daemon_pid(), 0);
    stop_process(connector);
    succeeded(SLOTBAG("set", "p", "--connect-timeout", "100ms"));
    ASSERT_OK(slotbag_discard(pool, &lease));
    EVENTUALLY(!counts->live || counts->accepted > 1);
    succeeded(SLOTBAG("set", "p", "--connect-timeout", "2m"));
    assert_true(echoes(borrowed(pool).fd));
    assert_int_equal(counts->most_live, 1);
    continue_process(connector);
    EVENTUALLY(has_exited(connector));
}

static void test_the_connector_has_no_privilege_and_goes_with_its_connection(void **state)
{
    (void)state;
    struct slotbag *pool = relayed_pool();
    assert_int_equal(child_of(daemon_pid(), 0), 0);
    struct slotbag_lease lease = borrowed(pool);
    pid_t connector = child_of(daemon_pid(), 0);
    const char *status = read_file(format("/proc/%d/status", connector));
    ASSERT_CONTAINS(status, "CapPrm:\t0000000000000000\nCapEff:\t0000000000000000\n");
    ASSERT_CONTAINS(status, "NoNewPrivs:\t1\n");
    assert_null(strstr(read_file(format("/proc/%d/maps", daemon_pid())), "libssl"));
    ASSERT_OK(slotbag_return(pool, &lease));
    succeeded(SLOTBAG("shutdown"));
    EVENTUALLY(has_exited(connector) && !counts->live);
}

static void test_a_missing_or_broken_connector_is_explained(void **state)
{
    (void)state;
    make_certificates("localhost");
    start_tls_server(false);
    const char *copy = sandbox_path("slotbagd");
    succeeded(RUN("cp", built("bin/slotbagd"), copy));
    succeeded(RUN(copy, "--detach"));
    ASSERT_CONTAINS(TRY(at_host("localhost")), "need slotbag-connector, which is not installed");
    const char *broken = sandbox_path("slotbag-connector");
    write_file(broken, "#!/bin/sh\necho no libpq.so here >&2; exit 127\n");
    assert_int_equal(chmod(broken, 0755), 0);
    ASSERT_CONTAINS(TRY(at_host("localhost")),
                    "libpq5): the connector exited with status 127: no libpq.so here");
    assert_int_equal(unlink(broken), 0);
    succeeded(RUN("cp", built("libexec/slotbag/slotbag-connector"), sandbox_root()));
    assert_string_equal(TRY(at_host("localhost"), trusting(ca)), "");
}

static void test_redis_is_logged_in_to_through_tls(void **state)
{
    (void)state;
    make_certificates("localhost");
    start_redis(&pool_server, format("port 0\ntls-port %u\ntls-cert-file %s\ntls-key-file %s\n"
                                     "tls-auth-clients no\nrequirepass hunter2",
                                     pool_server.port, servers_own.file, servers_own.key));
    CREATE("p", "slots=1", format("connect=rediss://:hunter2@localhost:%u/3", pool_server.port),
           trusting(ca), PATIENT);
    int fd = borrowed(open_pool("p")).fd;
    char reply[1024] = "";
    assert_true(send_text(fd, "CLIENT INFO\r\n") && recv(fd, reply, sizeof(reply) - 1, 0) > 0);
    ASSERT_CONTAINS(reply, " db=3 ");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_issuer_and_the_name_are_verified_unless_that_is_turned_off),
        TEST(test_a_certificate_for_another_name_is_refused),
        TEST(test_a_client_certificate_is_sent_and_its_lack_explained),
        TEST(test_a_server_that_does_not_speak_tls_is_explained),
        TEST(test_the_server_answers_after_our_half_has_ended),
        TEST(test_a_large_transfer_is_held_back_and_arrives_whole),
        TEST(test_one_connector_relays_for_a_pool_and_no_connection_holds_up_another),
        TEST(test_late_tickets_and_new_keys_are_not_seen_by_members),
        TEST(test_the_server_never_counts_more_than_the_slots),
        TEST(test_a_stopped_connector_does_not_keep_its_slot),
        TEST(test_the_connector_has_no_privilege_and_goes_with_its_connection),
        TEST(test_a_missing_or_broken_connector_is_explained),
        TEST(test_redis_is_logged_in_to_through_tls),
    };
    return RUN_ONCE(tests);
}
