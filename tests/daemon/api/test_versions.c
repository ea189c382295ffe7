/* A client and a daemon with different layouts refuse each other. */
#include <sys/socket.h>

#include "common/run_dir.h"
#include "tests/support/bystander.h"
#include "tests/support/daemon.h"

static int listen_as_the_daemon(void)
{
    struct sb_run_dir run_dir;
    assert_int_equal(sb_run_dir_own(&run_dir, &(struct sb_error){""}), 0);
    struct sockaddr_un address = sb_run_dir_socket(&run_dir, -1);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    assert_int_equal(bind(fd, (struct sockaddr *)&address, sizeof(address)), 0);
    assert_int_equal(listen(fd, 1), 0);
    return fd;
}

static int readable(int fd)
{
    assert_true(becomes_readable(fd));
    return fd;
}

static void test_a_client_of_another_layout_is_refused_and_given_nothing(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    SB_AUTO_CLOSE int daemon = dial_daemon();
    struct sb_control_request join = {.protocol = SB_PROTOCOL + 1, .op = SB_OP_JOIN, .name = "p"};
    assert_int_equal(send(daemon, &join, sizeof(join), 0), sizeof(join));

    struct sb_control_reply reply;
    int fds[SB_MAX_FDS];
    assert_int_equal(sb_receive_reply(readable(daemon), &reply, fds), sizeof(reply));
    assert_int_equal(reply.status, -EPROTO);
    ASSERT_CONTAINS(reply.message.text, format("layout version %u", SB_LAYOUT_VERSION + 1));
    assert_int_equal(fds[0], -1);
    assert_int_equal(pool_number("p", "members"), 0);
}

static void test_a_daemon_of_another_layout_is_refused(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    succeeded(SLOTBAG("shutdown"));
    struct child client = child_start(NULL);
    SB_AUTO_CLOSE int listener = listen_as_the_daemon();

    child_begin(client, step_open, (long)"p");
    SB_AUTO_CLOSE int connection = accept(readable(listener), NULL, NULL);
    struct sb_control_reply welcome = {.protocol = SB_PROTOCOL + 1};
    assert_int_equal(sb_send_reply(readable(connection), &welcome, NULL), 0);

    struct step_result refused = child_finish(client);
    assert_int_equal(refused.rc, -EPROTO);
    ASSERT_CONTAINS(refused.errmsg, format("layout version %u", SB_LAYOUT_VERSION + 1));
}

static void test_client_with_another_layout_is_refused_before_any_write(void **state)
{
    (void)state;
    set_up_pools(NULL);
    struct sb_bag bag = map_segment("own");
    static char before[WORDS_START + WORDS_LENGTH];
    memcpy(before, bag.segment, sizeof(before));
    struct sb_control_request join = request_for(SB_OP_JOIN, "own");
    join.protocol++;

    /* Another version's request may have another size. */
    const size_t lengths[] = {sizeof(join), sizeof(join.protocol)};
    for (size_t i = 0; i < SB_LENGTH(lengths); i++) {
        struct sb_control_reply reply = refusal_of(&join, lengths[i]);
        assert_int_equal(reply.status, -EPROTO);
        ASSERT_CONTAINS(reply.message.text, format("layout version %u", SB_LAYOUT_VERSION + 1));
    }

    static char after[sizeof(before)];
    memcpy(after, bag.segment, sizeof(after));
    size_t sweeps = offsetof(struct sb_segment, header.sweeps); /* which rises by itself */
    memcpy(after + sweeps, before + sweeps, sizeof(uint32_t));
    assert_memory_equal(after, before, sizeof(before));
    assert_int_equal(pool_number("own", "members"), 0);
}

static void test_library_refuses_a_daemon_with_another_layout(void **state)
{
    (void)state;
    create_own();
    succeeded(SLOTBAG("shutdown"));
    struct sb_run_dir run_dir;
    assert_int_equal(sb_run_dir_own(&run_dir, &(struct sb_error){""}), 0);
    struct sockaddr_un address = sb_run_dir_socket(&run_dir, -1);
    SB_AUTO_CLOSE int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    assert_int_equal(bind(listener, (struct sockaddr *)&address, sizeof(address)), 0);
    assert_int_equal(listen(listener, 1), 0);
    struct child client = child_start(NULL);

    child_begin(client, step_open, (long)"own");
    assert_true(becomes_readable(listener));
    SB_AUTO_CLOSE int accepted = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    assert_int_equal(
        sb_send_reply(accepted, &(struct sb_control_reply){.protocol = SB_PROTOCOL + 1}, NULL), 0);

    struct step_result refused = child_finish(client);
    assert_int_equal(refused.rc, -EPROTO);
    ASSERT_CONTAINS(refused.errmsg, format("layout version %u", SB_LAYOUT_VERSION + 1));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_client_of_another_layout_is_refused_and_given_nothing),
        TEST(test_a_daemon_of_another_layout_is_refused),
        TEST(test_client_with_another_layout_is_refused_before_any_write),
        TEST(test_library_refuses_a_daemon_with_another_layout),
    };
    return RUN_ONCE(tests);
}
