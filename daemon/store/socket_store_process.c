#include "daemon/store/socket_store_process.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "daemon/os/array.h"
#include "daemon/os/connector_message.h"
#include "daemon/store/member_table.h"

#define DAEMON STDIN_FILENO
#define LISTENER STDOUT_FILENO
#define LISTENER_PATH "../" SOCKET_STORE_FILE
#define RECHECK_MS 200

struct stored {
    struct socket_store_message slot;
    int socket;
};

static struct stored *all;
static uint32_t count;
static uint32_t room;

static void drop(uint32_t at)
{
    close(all[at].socket);
    all[at] = all[--count];
}

static void replace(const struct socket_store_message *slot, int socket)
{
    for (uint32_t at = count; at--;)
        if (all[at].slot.index == slot->index &&
            !strcmp(all[at].slot.member_table.text, slot->member_table.text))
            drop(at);
    if (socket >= 0 && ARRAY_GROW(all, room, count + 1))
        all[count++] = (struct stored){*slot, socket};
    else
        sb_close(&socket);
}

static void serve_daemon(void)
{
    for (;;) {
        struct socket_store_message slot;
        int fds[CONNECTOR_FDS];
        await_event(DAEMON, POLLIN, -1);
        if (connector_receive(DAEMON, &slot, sizeof(slot), fds))
            replace(&slot, fds[0]);
        else if (errno != EAGAIN && errno != EMFILE)
            return;
    }
}

/* With no member left, ours is the copy that would keep the connection open. */
static void drop_those_without_members(void)
{
    struct file_name asked = {""};
    bool has_members = false;
    for (uint32_t at = count; at--;) {
        if (strcmp(asked.text, all[at].slot.member_table.text) != 0) {
            asked = all[at].slot.member_table;
            SB_AUTO_CLOSE int table = open(asked.text, O_RDONLY | O_CLOEXEC);
            has_members = table >= 0 && member_table_has_locks(table);
        }
        if (!has_members)
            drop(at);
    }
}

static void hand_over(void)
{
    SB_AUTO_CLOSE int successor = accept4(LISTENER, NULL, NULL, SOCK_CLOEXEC);
    for (uint32_t at = 0; successor >= 0 && at < count; at++)
        if (!await_event(successor, POLLOUT, SOCKET_STORE_WAIT_MS) ||
            !connector_send(successor, "", 1, (int[]){all[at].socket, -1}))
            return;
}

static ino_t listener_inode(void)
{
    struct stat status;
    return stat(LISTENER_PATH, &status) == 0 ? status.st_ino : 0;
}

_Noreturn void socket_store_main(void)
{
    prctl(PR_SET_NAME, SOCKET_STORE_PROGRAM);
    signal(SIGHUP, SIG_IGN); /* pidof(1) may take us for the daemon */
    ino_t own = listener_inode();
    pid_t child = own ? fork() : -1;
    if (child != 0)
        _exit(child < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
    serve_daemon();
    drop_those_without_members();
    /* Once no daemon can reach us, our copies would only keep slots out of use. */
    while (count && !await_event(LISTENER, POLLIN, RECHECK_MS) && listener_inode() == own)
        drop_those_without_members();
    hand_over();
    _exit(EXIT_SUCCESS);
}
