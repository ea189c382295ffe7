/* The client of etcd's gateway, against real servers. */

#include "daemon/cluster/etcd_mirror.h"
#include "daemon/cluster/etcd_writes.h"
#include "tests/support/etcd.h"
#include "tests/support/servers.h"

#define PREFIX "/slotbag/p/"

#define UNTIL(etcd, condition)                                                                     \
    for (int64_t until_ns = sb_now_ns() + DEADLINE_MS * SB_MS; !(condition);                       \
         wait_or_fail(etcd, until_ns))

static void wait_or_fail(struct etcd *etcd, int64_t until_ns)
{
    assert_true(sb_now_ns() < until_ns);
    etcd_wait(etcd, -1, 100);
}

struct outcome {
    bool is_known;
    enum etcd_outcome outcome;
    struct sb_error error;
    bool committed;
    int64_t revision;
    int64_t lease;
    int64_t seconds;
};

static void note(void *context, const struct etcd_answer *answer)
{
    *(struct outcome *)context = (struct outcome){true,
                                                  answer->outcome,
                                                  answer->error,
                                                  etcd_committed(answer),
                                                  answer->revision,
                                                  etcd_lease_id(answer),
                                                  etcd_lease_seconds(answer)};
}

static struct outcome awaited(struct etcd *etcd, const struct outcome *outcome)
{
    UNTIL(etcd, outcome->is_known);
    return *outcome;
}

static struct outcome commit(struct etcd *etcd, struct etcd_transaction *transaction)
{
    struct outcome outcome = {0};
    etcd_commit(etcd, transaction, note, &outcome);
    return awaited(etcd, &outcome);
}

static struct outcome put(struct etcd *etcd, const char *name, int64_t lease)
{
    struct etcd_transaction transaction = {0};
    etcd_put(&transaction, format(PREFIX "%s", name), name, lease);
    return commit(etcd, &transaction);
}

static struct outcome about_lease(struct etcd *etcd, typeof(etcd_renew) *call, int64_t number)
{
    struct outcome outcome = {0};
    call(etcd, number, note, &outcome);
    return awaited(etcd, &outcome);
}

static void close_client(void *etcd)
{
    etcd_close(etcd);
}

static struct etcd *open_client(const struct etcd_servers *servers, struct etcd_options options)
{
    if (!options.endpoints) {
        options.endpoints = servers->endpoints;
        options.endpoint_count = servers->count;
    }
    options.timeout_ms = options.timeout_ms ?: DEADLINE_MS / 2;
    struct etcd *etcd = NULL;
    assert_int_equal(etcd_open(&options, &etcd, &(struct sb_error){""}), 0);
    at_test_end(close_client, etcd);
    return etcd;
}

static void ignore_change(struct etcd_mirror *mirror)
{
    (void)mirror;
}

static void free_mirror(void *mirror)
{
    etcd_mirror_free(mirror);
    free(mirror);
}

static struct etcd_mirror *new_mirror(struct etcd *etcd)
{
    struct etcd_mirror *mirror = malloc(sizeof(*mirror));
    assert_non_null(mirror);
    *mirror = (struct etcd_mirror){.etcd = etcd, .prefix = PREFIX, .on_change = ignore_change};
    at_test_end(free_mirror, mirror);
    return mirror;
}

/* Starts it again after each failure, as its owner would. */
static void await_key(struct etcd_mirror *mirror, const char *name)
{
    UNTIL(mirror->etcd, mirror->is_current && etcd_mirror_find(mirror, name))
    {
        if (etcd_mirror_has_failed(mirror))
            etcd_mirror_start(mirror);
    }
}

static void expect_failure(struct outcome outcome, enum etcd_outcome expected, const char *words)
{
    ASSERT_CONTAINS(outcome.error.text, words);
    assert_int_equal(outcome.outcome, expected);
}

static void test_transactions_and_leases_do_as_they_say(void **state)
{
    (void)state;
    struct etcd *etcd =
        open_client(start_etcd((struct etcd_server_options){0}), (struct etcd_options){0});
    struct etcd_mirror *mirror = new_mirror(etcd);
    struct outcome granted = about_lease(etcd, etcd_grant, 60);
    int64_t revision = put(etcd, "a", granted.lease).revision;
    struct etcd_transaction transaction = {0};
    for (int64_t guess = revision - 1; guess <= revision; guess++) {
        etcd_if_revision(&transaction, PREFIX "a", guess);
        etcd_if_revision(&transaction, PREFIX "b", 0);
        assert_int_equal(commit(etcd, &transaction).committed, guess == revision);
        etcd_if_none_newer(&transaction, PREFIX, guess);
        assert_int_equal(commit(etcd, &transaction).committed, guess == revision);
    }
    await_key(mirror, "a");
    assert_int_equal(etcd_mirror_find(mirror, "a")->lease, granted.lease);
    assert_int_equal(etcd_mirror_find(mirror, "a")->modified, revision);
    assert_int_equal(about_lease(etcd, etcd_renew, granted.lease).seconds, 60);

    assert_int_equal(about_lease(etcd, etcd_revoke, granted.lease).outcome, ETCD_DONE);

    UNTIL(etcd, !mirror->keys.count);
    struct outcome renewed = about_lease(etcd, etcd_renew, granted.lease);
    assert_int_equal(renewed.outcome, ETCD_DONE);
    assert_int_equal(renewed.seconds, 0);
    expect_failure(put(etcd, "a", granted.lease), ETCD_NO_LEASE, "lease not found");
}

static void test_a_mirror_lists_many_pages_and_outlasts_compaction_and_a_restart(void **state)
{
    (void)state;
    struct etcd_servers *servers = start_etcd((struct etcd_server_options){0});
    struct etcd *etcd = open_client(servers, (struct etcd_options){0});
    struct etcd_transaction transaction = {0};
    for (size_t key = 0; key < 17 * ETCD_MAX_OPERATIONS; key++) {
        etcd_put(&transaction, format(PREFIX "k/%zu", key), format("%zu", key), 0);
        if (!etcd_room(&transaction))
            assert_true(commit(etcd, &transaction).committed);
    }
    succeeded(ETCDCTL(servers, "put", "/slotbag/p2/other", "x"));
    struct etcd_mirror *mirror = new_mirror(etcd);
    etcd_mirror_start(mirror);
    UNTIL(etcd, mirror->listings);
    assert_int_equal(mirror->keys.count, 17 * ETCD_MAX_OPERATIONS);
    assert_int_equal(etcd_mirror_under(mirror, "k/200").count, 11);
    assert_string_equal(etcd_mirror_find(mirror, "k/2000")->value, "2000");

    /* The watch has not been sent yet. */
    succeeded(ETCDCTL(servers, "del", "--prefix", PREFIX "k/"));
    succeeded(ETCDCTL(servers, "put", PREFIX "after", "x"));
    succeeded(ETCDCTL(servers, "compact", format("%ld", (long)mirror->revision + 2)));
    await_key(mirror, "after");
    assert_int_equal(mirror->keys.count, 1);
    assert_int_equal(mirror->listings, 2);

    kill_process(servers->pids[0]);
    UNTIL(etcd, !mirror->is_current);
    expect_failure(put(etcd, "down", 0), ETCD_NO_ANSWER, servers->endpoints[0]);
    restart_etcd_member(servers, 0);
    await_etcd(servers);
    assert_true(put(etcd, "up", 0).committed);
    await_key(mirror, "up");
}

static void test_calls_and_watches_leave_a_leader_that_stops(void **state)
{
    (void)state;
    struct etcd_servers *servers = start_etcd((struct etcd_server_options){.members = 3});
    size_t leader = etcd_leader(servers);
    const char *endpoints[] = {format("127.0.0.1:%u", reserve_address(AF_INET).port),
                               servers->endpoints[leader], servers->endpoints[(leader + 1) % 3]};
    struct etcd *etcd =
        open_client(servers, (struct etcd_options){endpoints, 3, .timeout_ms = 500});
    struct etcd_mirror *mirror = new_mirror(etcd);
    EVENTUALLY(put(etcd, "before", 0).committed);
    await_key(mirror, "before");

    stop_process(servers->pids[leader]);

    EVENTUALLY(put(etcd, "after", 0).committed);
    await_key(mirror, "after");
}

static void test_a_login_is_renewed_and_a_wrong_one_is_explained(void **state)
{
    (void)state;
    struct etcd_servers *servers = start_etcd((struct etcd_server_options){.wants_login = true});
    struct etcd *nameless = open_client(servers, (struct etcd_options){0});
    struct etcd *wrong =
        open_client(servers, (struct etcd_options){.user = ETCD_USER, .password = "x"});
    struct etcd *etcd =
        open_client(servers, (struct etcd_options){.user = ETCD_USER, .password = ETCD_PASSWORD});
    expect_failure(put(nameless, "a", 0), ETCD_REFUSED, "wants a user and a password");
    expect_failure(put(wrong, "a", 0), ETCD_REFUSED, "invalid user ID or password");
    struct etcd_transaction transaction = {0};
    etcd_delete(&transaction, "/elsewhere");
    expect_failure(commit(etcd, &transaction), ETCD_REFUSED, "permission denied; cluster_username");
    assert_true(put(etcd, "a", 0).committed);

    succeeded(ETCDCTL(servers, "user", "add", "another:x"));
    kill_process(servers->pids[0]); /* which forgets its tokens */
    restart_etcd_member(servers, 0);
    await_etcd(servers);

    EVENTUALLY(put(etcd, "b", 0).committed);
    await_key(new_mirror(etcd), "b");
}

static void test_tls_checks_both_sides(void **state)
{
    (void)state;
    struct etcd_servers *servers = start_etcd((struct etcd_server_options){.uses_tls = true});
    struct etcd_options options = {.uses_tls = true,
                                   .ca_file = make_certificate("other", NULL).file};
    expect_failure(put(open_client(servers, options), "a", 0), ETCD_REFUSED, "cluster_ca_file");
    options.ca_file = sandbox_path("missing");
    expect_failure(put(open_client(servers, options), "a", 0), ETCD_REFUSED, "missing");
    options.ca_file = servers->ca.file;
    assert_false(put(open_client(servers, options), "a", 0).committed);
    options.cert_file = servers->client.file;
    options.key_file = servers->client.key;
    struct etcd *etcd = open_client(servers, options);
    assert_true(put(etcd, "a", 0).committed);
    await_key(new_mirror(etcd), "a");

    options.endpoints = &(const char *){format("127.0.0.1%s", strchr(servers->endpoints[0], ':'))};
    options.endpoint_count = 1;
    expect_failure(put(open_client(servers, options), "a", 0), ETCD_REFUSED, "subject name");
}

static void test_a_server_that_is_not_etcd_is_named_as_that(void **state)
{
    (void)state;
    struct server_address address = reserve_address(AF_INET);
    start_mock(&address, "", "HTTP/1.1 404 No\r\nContent-Length: 4\r\n\r\nnope");
    const char *endpoint = format("127.0.0.1:%u", address.port);
    expect_failure(
        put(open_client(NULL, (struct etcd_options){&endpoint, .endpoint_count = 1}), "a", 0),
        ETCD_REFUSED, "not that of etcd's v3 gateway: HTTP 404, nope");
}

static void test_an_error_does_not_repeat_a_password_that_the_server_repeats(void **state)
{
    (void)state;
    struct server_address address = reserve_address(AF_INET);
    start_mock(&address, "", "HTTP/1.1 400 No\r\nContent-Length: 18\r\n\r\nbad {\"p\":\"secret\"}");
    const char *endpoint = format("127.0.0.1:%u", address.port);
    struct etcd_options options = {&endpoint, 1, .user = "u", .password = "secret"};
    struct outcome outcome = put(open_client(NULL, options), "a", 0);
    expect_failure(outcome, ETCD_REFUSED, "HTTP 400, bad");
    assert_null(strstr(outcome.error.text, "secret"));
}

static void test_a_login_over_tls_needs_a_certificate_without_a_common_name(void **state)
{
    (void)state;
    struct etcd_servers *servers =
        start_etcd((struct etcd_server_options){.uses_tls = true, .wants_login = true});
    struct etcd_options options = {.uses_tls = true,
                                   .ca_file = servers->ca.file,
                                   .cert_file = servers->client.file,
                                   .key_file = servers->client.key,
                                   .user = ETCD_USER,
                                   .password = ETCD_PASSWORD};
    expect_failure(put(open_client(servers, options), "a", 0), ETCD_REFUSED,
                   "a certificate without a Common Name");
    options.cert_file = sandbox_path("nameless.crt");
    succeeded(RUN("openssl", "req", "-x509", "-key", options.key_file, "-subj", "/O=hosts", "-CA",
                  servers->ca.file, "-CAkey", servers->ca.key, "-out", options.cert_file));
    assert_true(put(open_client(servers, options), "a", 0).committed);
}

static void test_a_hosts_name_does_not_decide_what_a_failure_means(void **state)
{
    (void)state;
    const char *detail = "Failed to connect to alerts port 2379";
    assert_int_equal(etcd_transport_failure(CURLE_COULDNT_CONNECT, detail, false).outcome,
                     ETCD_NO_ANSWER);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_transactions_and_leases_do_as_they_say),
        TEST(test_a_mirror_lists_many_pages_and_outlasts_compaction_and_a_restart),
        TEST(test_calls_and_watches_leave_a_leader_that_stops),
        TEST(test_a_login_is_renewed_and_a_wrong_one_is_explained),
        TEST(test_tls_checks_both_sides),
        TEST(test_a_server_that_is_not_etcd_is_named_as_that),
        TEST(test_an_error_does_not_repeat_a_password_that_the_server_repeats),
        TEST(test_a_login_over_tls_needs_a_certificate_without_a_common_name),
        TEST(test_a_hosts_name_does_not_decide_what_a_failure_means),
    };
    return RUN_ONCE(tests);
}
