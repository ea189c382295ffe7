/* Whatever a member writes, truncates or sends, it harms its own pool at most. */
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "common/run_dir.h"
#include "shm/cell.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/rlimits.h"

#define SLOTS 4
#define WORDS_START sizeof(struct sb_segment)
#define WORDS_LENGTH (SLOTS * sizeof(struct sb_slot))
#define MANY_CONNECTIONS (3 * FEW_DESCRIPTORS)

/* A daemon with the pool "own", and a bystander's pool in which a slot is held throughout. */
struct fixture {
    pid_t daemon;
    struct child bystander;
};

static void create_own(void)
{
    CREATE("own", format("values=1-%d", SLOTS));
}

static struct fixture set_up(void (*prepare)(void))
{
    struct fixture fixture = {.daemon = launch_daemon(prepare)};
    create_own();
    CREATE("other", "slots=2");
    fixture.bystander = holder("other", 1);
    return fixture;
}

/* By PID, since a daemon that had crashed would be replaced without a word. */
static void assert_unharmed(struct fixture fixture)
{
    assert_reclaims("other");
    assert_int_equal(pool_number("other", "held"), 1);
    assert_int_equal(daemon_pid(), fixture.daemon);
}

/* A damaged segment cannot say who holds what, so its members must go first. */
static void assert_own_can_be_made_anew(const struct child members[], size_t count)
{
    succeeded(SLOTBAG("destroy", "own", "--force"));
    for (size_t i = 0; i < count; i++)
        kill_process(members[i].pid);
    create_own();
    assert_whole("own", SLOTS);
}

/* The same file that a member is handed when it joins. */
static int open_own(const char *suffix)
{
    int fd = open(bag_path(format("pools/own.%s", suffix)), O_RDWR | O_CLOEXEC);
    assert_true(fd >= 0);
    return fd;
}

static void fill_with_noise(void *bytes, size_t length)
{
    static unsigned short seed[3] = {1, 2, 3};
    for (size_t i = 0; i < length; i++)
        ((unsigned char *)bytes)[i] = (unsigned char)nrand48(seed);
}

#define NOISE (-1)
#define CUT (-2)

struct damage {
    const char *file;
    int byte; /* or NOISE; or CUT, which truncates at the start */
    size_t start;
    size_t length;
};

static void inflict(const struct damage *damage)
{
    SB_AUTO_CLOSE int fd = open_own(damage->file);
    if (damage->byte == CUT) {
        assert_int_equal(ftruncate(fd, (off_t)damage->start), 0);
        return;
    }
    static char bytes[WORDS_START + WORDS_LENGTH];
    if (damage->byte == NOISE)
        fill_with_noise(bytes, damage->length);
    else
        memset(bytes, damage->byte, damage->length);
    assert_int_equal(pwrite(fd, bytes, damage->length, (off_t)damage->start), damage->length);
}

static const struct damage overwritings[] = {
    {"segment", 0, 0, WORDS_START + WORDS_LENGTH},
    {"segment", 0xff, 0, WORDS_START + WORDS_LENGTH},
    {"segment", NOISE, 0, WORDS_START + WORDS_LENGTH},
    {"segment", 0xff, WORDS_START, WORDS_LENGTH},
    {"segment", NOISE, offsetof(struct sb_segment, cells), SB_BLOCK},
};

static const struct damage truncations[] = {
    {"segment", CUT, 0, 0},
    {"segment", CUT, SB_BLOCK, 0},
    {"segment", CUT, WORDS_START + 1, 0},
    {"data", CUT, 0, 0},
};

/* The member may still be using its token, so until it has gone nobody else may have one. */
static void check_damage(const struct damage damages[], size_t count, const char *diagnosis,
                         bool while_daemon_is_down)
{
    struct fixture fixture = set_up(NULL);
    const char *said = format("pool own: its segment was %s", diagnosis);
    for (size_t i = 0; i < count; i++) {
        struct child bad_member = holder("own", 1);
        if (while_daemon_is_down)
            kill_process(fixture.daemon);
        inflict(&damages[i]);
        if (while_daemon_is_down)
            fixture.daemon = launch_daemon(NULL);

        ASSERT_CONTAINS(text_field(pool_json("own"), "shut"), diagnosis);
        assert_int_equal(count_of(launch_log(), said), i + 1);
        struct step_result refused = child_do(child_start(NULL), step_open, (long)"own");
        assert_true(refused.rc < 0);
        ASSERT_CONTAINS(refused.errmsg, diagnosis);
        assert_unharmed(fixture);

        kill_process(bad_member.pid);
        EVENTUALLY(!json_object_get(pool_json("own"), "shut"));
        assert_whole("own", SLOTS);
    }
    EXPECT_STEP(fixture.bystander, step_return, 0);
}

static void test_overwritten_segment_shuts_only_its_pool(void **state)
{
    (void)state;
    check_damage(overwritings, SB_LENGTH(overwritings), "overwritten", false);
}

static void test_truncated_segment_shuts_only_its_pool(void **state)
{
    (void)state;
    check_damage(truncations, SB_LENGTH(truncations), "truncated", false);
}

static void test_new_daemon_survives_an_overwritten_segment(void **state)
{
    (void)state;
    check_damage(overwritings, SB_LENGTH(overwritings), "overwritten", true);
}

static void test_new_daemon_survives_a_truncated_segment(void **state)
{
    (void)state;
    check_damage(truncations, SB_LENGTH(truncations), "truncated", true);
}

/* Settling a death reads the words before anything has looked at the file's size. */
static void test_truncating_and_dying_does_not_take_the_daemon_along(void **state)
{
    (void)state;
    struct fixture fixture = set_up(NULL);
    for (size_t i = 0; i < SB_LENGTH(truncations); i++) {
        struct child bad_member = holder("own", 1);
        stop_process(fixture.daemon);
        inflict(&truncations[i]);
        kill_process(bad_member.pid);
        continue_process(fixture.daemon);

        assert_unharmed(fixture);
        EVENTUALLY(pool_number("own", "free") == SLOTS);
        assert_int_equal(count_of(launch_log(), "truncated"), i + 1);
        assert_whole("own", SLOTS);
    }
}

static void test_damage_is_noticed_unprompted_and_ends_the_waits(void **state)
{
    (void)state;
    set_up(NULL);
    struct child all = holder("own", SLOTS);
    struct child next = waiter("own", 1);

    inflict(&(struct damage){"segment", 0xff, WORDS_START, WORDS_LENGTH});

    assert_int_equal(child_finish(next).rc, -ESHUTDOWN);
    EVENTUALLY(strstr(launch_log(), "overwritten"));
    assert_own_can_be_made_anew((struct child[]){all, next}, 2);
}

/* A stray memset: every word is one that the daemon could have written, but did not. */
static void test_zeroed_words_do_not_starve_a_pool_in_silence(void **state)
{
    (void)state;
    set_up(NULL);
    struct child bad_member = holder("own", 1);

    inflict(&(struct damage){"segment", 0, WORDS_START, WORDS_LENGTH});

    EVENTUALLY(strstr(launch_log(), "overwritten"));
    kill_process(bad_member.pid);
    EVENTUALLY(pool_number("own", "free") == SLOTS);
}

/* Changes the bytes, and the file's size, under the daemon as it reads. */
static int step_scribble_for_ever(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    static const size_t places[] = {offsetof(struct sb_header, patience_ns),
                                    offsetof(struct sb_header, slot_high_water),
                                    offsetof(struct sb_header, queued),
                                    offsetof(struct sb_segment, marks),
                                    offsetof(struct sb_segment, cells),
                                    offsetof(struct sb_segment, hints),
                                    WORDS_START};
    SB_AUTO_CLOSE int fd = open_own("segment");
    for (size_t turn = 0;; turn++) {
        uint64_t noise = 0;
        fill_with_noise(&noise, sizeof(noise));
        if (pwrite(fd, &noise, sizeof(noise), (off_t)places[turn % SB_LENGTH(places)]) < 0 ||
            ftruncate(fd, (off_t)(turn % 16 ? sb_segment_size(SLOTS) : SB_BLOCK)) < 0)
            return -errno;
    }
}

static void test_daemon_outlives_a_member_that_never_stops_scribbling(void **state)
{
    (void)state;
    struct fixture fixture = set_up(NULL);
    for (int round = 0; round < 8; round++) {
        struct child victim = holder("own", 1);
        struct child bad_member = holder("own", 1);
        child_begin(bad_member, step_scribble_for_ever, 0);
        kill_process(victim.pid);

        EVENTUALLY(json_object_get(pool_json("own"), "shut"));
        assert_unharmed(fixture);
        assert_false(child_is_done(bad_member));
        assert_own_can_be_made_anew(&bad_member, 1);
    }
}

/* A million void offers and a full line: served naively, four thousand million steps. */
static void test_costliest_segment_does_not_stall_the_daemon(void **state)
{
    (void)state;
    struct fixture fixture = set_up(NULL);
    CREATE("huge", format("slots=%u", SB_MAX_SLOTS));
    struct sb_bag bag = map_segment("huge");
    holder("huge", 1);
    struct child bad_member = holder("huge", 1);

    stop_process(fixture.daemon);
    atomic_store(&sb_header(&bag)->slot_high_water, SB_MAX_SLOTS);
    for (uint32_t index = 0; index < SB_MAX_SLOTS; index++)
        atomic_store(sb_word_at(&bag, index), sb_word_moved(0, SB_OFFERED, SB_MAX_WAITERS - 1));
    for (uint32_t cell = 0; cell < SB_MAX_WAITERS - 1; cell++) {
        assert_int_equal(
            sb_cell_enter(&bag, (struct sb_cell_owner){0}, SB_MAX_SLOTS, SB_NONE, true, false),
            cell);
        sb_cell_arm(&bag, cell);
    }
    kill_process(bad_member.pid);
    continue_process(fixture.daemon);

    assert_unharmed(fixture);
    succeeded(SLOTBAG("destroy", "huge", "--force"));
}

/* Fails unless the answer is a refusal in words, with no descriptors. */
static struct sb_control_reply refusal_of(const void *packet, size_t length)
{
    SB_AUTO_CLOSE int socket = dial_daemon();
    assert_int_equal(send(socket, packet, length, 0), length);
    assert_true(becomes_readable(socket));
    struct sb_control_reply reply;
    int fds[SB_MAX_FDS];
    assert_int_equal(sb_receive_reply(socket, &reply, fds), sizeof(reply));
    assert_int_equal(fds[0], -1);
    assert_true(reply.status < 0);
    assert_in_range(strnlen(reply.message.text, sizeof(reply.message.text)), 1,
                    sizeof(reply.message.text) - 1);
    return reply;
}

static void test_rubbish_is_refused_and_logged(void **state)
{
    (void)state;
    struct fixture fixture = set_up(NULL);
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
    assert_whole("own", SLOTS);
}

static void test_descriptors_sent_to_the_daemon_are_not_kept(void **state)
{
    (void)state;
    struct fixture fixture = set_up(NULL);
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
    struct fixture fixture = set_up(NULL);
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
    struct fixture fixture = set_up(NULL);
    daemon_pid();
    const char *descriptors = format("/proc/%d/fd/*", fixture.daemon);
    size_t before = count_paths(descriptors);

    assert_in_range(child_do(child_start(NULL), step_flood, MESSAGES).rc, MESSAGES / 2, MESSAGES);

    EVENTUALLY(pool_number("own", "members") == 0);
    EVENTUALLY(count_paths(descriptors) <= before);
    assert_in_range(count_of(launch_log(), "\n"), 1, MESSAGES / 20);
    assert_whole("own", SLOTS);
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
    struct fixture fixture = set_up(allow_few_descriptors);
    struct child mute = child_start(NULL);

    EXPECT_STEP(mute, step_connect_and_say_nothing, 0);

    assert_unharmed(fixture);
    assert_whole("own", SLOTS);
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
    struct fixture fixture = set_up(become_service_with_few_descriptors);
    daemon_pid();

    EXPECT_STEP(child_as(&outsider), step_ask_and_never_read, 0);

    assert_unharmed(fixture);
}

static void test_client_with_another_layout_is_refused_before_any_write(void **state)
{
    (void)state;
    set_up(NULL);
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

    assert_memory_equal(bag.segment, before, sizeof(before));
    assert_int_equal(pool_number("own", "members"), 0);
}

static void test_library_refuses_a_daemon_with_another_layout(void **state)
{
    (void)state;
    create_own();
    succeeded(SLOTBAG("shutdown"));
    struct sb_run_dir place;
    assert_int_equal(sb_run_dir_own(&place, &(struct sb_error){""}), 0);
    struct sockaddr_un address = sb_run_dir_socket(&place, -1);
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
        TEST(test_overwritten_segment_shuts_only_its_pool),
        TEST(test_truncated_segment_shuts_only_its_pool),
        TEST(test_new_daemon_survives_an_overwritten_segment),
        TEST(test_new_daemon_survives_a_truncated_segment),
        TEST(test_truncating_and_dying_does_not_take_the_daemon_along),
        TEST(test_damage_is_noticed_unprompted_and_ends_the_waits),
        TEST(test_zeroed_words_do_not_starve_a_pool_in_silence),
        TEST(test_daemon_outlives_a_member_that_never_stops_scribbling),
        TEST(test_costliest_segment_does_not_stall_the_daemon),
        TEST(test_rubbish_is_refused_and_logged),
        TEST(test_descriptors_sent_to_the_daemon_are_not_kept),
        TEST(test_others_are_served_during_a_flood),
        TEST(test_flood_leaves_nothing_behind),
        TEST(test_silent_connections_keep_nobody_out),
        TEST(test_answers_that_are_never_read_keep_nobody_out),
        TEST(test_client_with_another_layout_is_refused_before_any_write),
        TEST(test_library_refuses_a_daemon_with_another_layout),
    };
    return RUN_ONCE(tests);
}
