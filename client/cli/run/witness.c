#include "client/cli/run/witness.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include "common/clock.h"

#define STRAGGLER_NS (5 * SB_MS) /* for senders that go through the processes one by one */
#define ANSWER_MS 2000           /* the witness may have been stopped */

struct question {
    int signal;
    int had_it;
};

static pid_t witness;
static int channel = -1;

static _Noreturn void answer_questions(const struct job *job, int socket)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    set_process_title(job, "lease-witness", true);
    CLOSE_ALL_BUT(socket);
    struct question question;
    while (getppid() == job->wrapper && read(socket, &question, sizeof(question)) > 0) {
        sigset_t one = signal_set(question.signal, question.signal);
        struct timespec timeout = sb_timespec(STRAGGLER_NS);
        question.had_it = sigtimedwait(&one, NULL, &timeout) > 0;
        send(socket, &question, sizeof(question), MSG_NOSIGNAL);
    }
    _exit(EXIT_SUCCESS);
}

void witness_start(const struct job *job)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return;
    witness = fork();
    if (witness == 0)
        answer_questions(job, ends[1]);
    channel = ends[0];
    close(ends[1]);
}

void witness_stop(void)
{
    if (witness > 0 && kill(witness, SIGKILL) == 0)
        waitpid(witness, NULL, 0);
    sb_close(&channel);
    witness = 0;
}

bool witness_had_it_too(int signal)
{
    if (witness > 0 && waitpid(witness, NULL, WNOHANG) != 0)
        witness = 0;
    struct question question = {.signal = signal};
    if (witness <= 0 || send(channel, &question, sizeof(question), MSG_NOSIGNAL) < 0)
        return false;
    while (is_readable(channel, ANSWER_MS) && read(channel, &question, sizeof(question)) > 0)
        if (question.signal == signal)
            return question.had_it;
    return false;
}
