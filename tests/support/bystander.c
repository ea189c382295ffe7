#include "tests/support/bystander.h"

#include <sys/socket.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"

void create_own(void)
{
    CREATE("own", format("values=1-%d", OWN_SLOTS));
}

struct fixture set_up_pools(void (*prepare)(void))
{
    struct fixture fixture = {.daemon = launch_daemon(prepare)};
    create_own();
    CREATE("other", "slots=2");
    fixture.bystander = holder("other", 1);
    return fixture;
}

void assert_unharmed(struct fixture fixture)
{
    assert_reclaims("other");
    assert_int_equal(pool_number("other", "held"), 1);
    assert_int_equal(daemon_pid(), fixture.daemon);
}

void fill_with_noise(void *bytes, size_t length)
{
    static unsigned short seed[3] = {1, 2, 3};
    for (size_t i = 0; i < length; i++)
        ((unsigned char *)bytes)[i] = (unsigned char)nrand48(seed);
}

struct sb_control_reply refusal_of(const void *packet, size_t length)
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
