/* Whatever a client sends to the daemon's socket, or fails to read, the others are served. */
#include <fcntl.h>
#include <sys/socket.h>

#include "common/run_dir.h"
#include "tests/support/bystander.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/rlimits.h"

#define MANY_CONNECTIONS (3 * FEW_DESCRIPTORS)

static void test_rubbish_is_refused_and_logged(void **state)
{
    (void)state;
    struct fixture fixture = set_up_pools(NULL);
    static struct {
        struct sb_control_request request;
        char settings[SB_SETTINGS_SIZE + 8];
    } packet;
    const size_t head = sizeof(packet.request);
    const size_t lengths[] = {1, 4, head - 1, head, head + 1, SB_SETTINGS_SIZE, sizeof(packet)};
    for (size_t i = 0; i < SB_LENGTH(lengths); i++) {
        fill_with_noise(&packet, sizeof(packet));
        refusal_of(&packet, lengths[i]);
        packet.request = request_for(SB_OP_CREATE, "new"); /* with noise for settings, or none */
        refusal_of(&packet, lengths[i]);
    }

    struct sb_control_request requests[] = {request_for(SB_OP_JOIN, "own"),
                                            request_for(SB_OP_JOIN, "own"),
                                            request_for(0, "own"),
                                            request_for(UINT16_MAX, "own"),
                                            request_for(SB_OP_JOIN, ""),
                                            request_for(SB_OP_DESTROY, "../pools/other"),
                                            request_for(SB_OP_ATTACH, "other")};
    memset(requests[0].name, 'x', sizeof(requests[0].name));
    memset(requests[1].label, 'x', sizeof(requests[1].label));
    for (size_t i = 0; i < SB_LENGTH(requests); i++)
        refusal_of(&requests[i], head);

    ASSERT_CONTAINS(launch_log(), format("refused pid %d", getpid()));
    assert_int_equal(json_array_size(json_object_get(status_json(), "pools")), 2);
    assert_unharmed(fixture);
    assert_whole("own", OWN_SLOTS);
}

static void test_descriptors_sent_to_the_daemon_are_not_kept(void **state)
{
    (void)state;
    struct fixture fixture = set_up_pools(NULL);
    int ends[2];
    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    SB_AUTO_CLOSE int reading = ends[0];
    SB_AUTO_CLOSE int socket = dial_daemon();

    int rc = sb_send_reply(socket, &(struct sb_control_reply){0},
                           (int[]){ends[1], ends[1], ends[1], -1});
    close(ends[1]);

    assert_true(rc == 0 || rc == -EPERM);   /* newer kernels refuse on the daemon's behalf */
    assert_true(becomes_readable(reading)); /* at its end: the last writer has closed */
    assert_unharmed(fixture);
}

/* Never reads an answer. Gives how many of its messages were sent. */
static int step_flood(struct child_state *state, long rounds)
{
    (void)state;
    const struct sb_control_request requests[] = {
        request_for(SB_OP_STATUS, ""), request_for(SB_OP_JOIN, "own"),
        request_for(SB_OP_NOTIFY, "own"), request_for(0, "")};
    int sent = 0;
    for (size_t turn = 0; rounds < 0 || turn < (size_t)rounds; turn++) {
        SB_AUTO_CLOSE int socket = dial_daemon();
        sent += send(socket, &requests[turn % SB_LENGTH(requests)], sizeof(requests[0]),
                     MSG_NOSIGNAL) > 0;
    }
    return sent;
}

static void test_others_are_served_during_a_flood(void **state)
{
    (void)state;
    struct fixture fixture = set_up_pools(NULL);
    struct child flooder = child_start(NULL);
    child_begin(flooder, step_flood, -1);
    EVENTUALLY(strstr(launch_log(), format("refused pid %d", flooder.pid)));

    assert_unharmed(fixture);

    assert_false(child_is_done(flooder));
}

static void test_flood_leaves_nothing_behind(void **state)
{
    (void)state;
    enum {
        MESSAGES = 2000
    };
    struct fixture fixture = set_up_pools(NULL);
    daemon_pid();
    const char *descriptors = format("/proc/%d/fd/*", fixture.daemon);
    size_t before = count_paths(descriptors);

    assert_in_range(child_do(child_start(NULL), step_flood, MESSAGES).rc, MESSAGES / 2, MESSAGES);

    EVENTUALLY(pool_number("own", "members") == 0);
    EVENTUALLY(count_paths(descriptors) <= before);
    assert_in_range(count_of(launch_log(), "\n"), 1, MESSAGES / 20);
    assert_whole("own", OWN_SLOTS);
}

static int connections[MANY_CONNECTIONS];

static int step_connect_and_say_nothing(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    for (size_t i = 0; i < SB_LENGTH(connections); i++)
        if ((connections[i] = dial_daemon()) < 0)
            return -errno;
    return 0;
}

static int step_await_hang_ups(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    for (size_t i = 0; i < SB_LENGTH(connections); i++)
        if (!becomes_readable(connections[i]))
            return -ETIMEDOUT;
    return 0;
}

static void test_silent_connections_keep_nobody_out(void **state)
{
    (void)state;
    struct fixture fixture = set_up_pools(allow_few_descriptors);
    struct child mute = child_start(NULL);

    EXPECT_STEP(mute, step_connect_and_say_nothing, 0);

    assert_unharmed(fixture);
    assert_whole("own", OWN_SLOTS);
    EXPECT_STEP(mute, step_await_hang_ups, 0);
    ASSERT_CONTAINS(launch_log(),
                    format("pid %d (uid %u), which sent nothing", mute.pid, geteuid()));
}

static int step_ask_and_never_read(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    struct sb_control_request request = request_for(SB_OP_STATUS, "");
    for (size_t i = 0; i < SB_LENGTH(connections); i++) {
        connections[i] = dial_daemon();
        send(connections[i], &request, sizeof(request), MSG_NOSIGNAL);
    }
    return 0;
}

static const struct user service = {61010, 61010, 0};

static void become_service_with_few_descriptors(void)
{
    allow_few_descriptors();
    become_user(&service);
}

/* The kernel counts unread descriptors against their sender's limit, unless the sender is root. */
static void test_answers_that_are_never_read_keep_nobody_out(void **state)
{
    (void)state;
    static const struct user outsider = {61011, 61011, 0};
    private_host();
    mount_tmpfs("/run/named", format("mode=755,uid=%u", service.uid));
    setenv(SB_DIR_VARIABLE, "/run/named", true);
    struct fixture fixture = set_up_pools(become_service_with_few_descriptors);
    daemon_pid();

    EXPECT_STEP(child_as(&outsider), step_ask_and_never_read, 0);

    assert_unharmed(fixture);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_rubbish_is_refused_and_logged),
        TEST(test_descriptors_sent_to_the_daemon_are_not_kept),
        TEST(test_others_are_served_during_a_flood),
        TEST(test_flood_leaves_nothing_behind),
        TEST(test_silent_connections_keep_nobody_out),
        TEST(test_answers_that_are_never_read_keep_nobody_out),
    };
    return RUN_ONCE(tests);
}
