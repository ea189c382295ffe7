/* The wrapper: to whoever started `slotbag run`, it is the command. */
#include <poll.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "client/cli/cli.h"
#include "client/cli/job.h"
#include "shm/cleanup.h"
#include "shm/text.h"

static struct {
    struct job *job;
    pid_t keeper; /* 0 once it has gone */
    int channel;
    int signals;
    bool ended;
} wrapper;

static sigset_t only(int signal)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    return set;
}

static _Noreturn void exit_as_command_did(void)
{
    int status = wrapper.job->status;
    if (WIFEXITED(status))
        _exit(WEXITSTATUS(status));
    prctl(PR_SET_DUMPABLE, 0); /* any core file is the command's */
    sigset_t fatal = only(WTERMSIG(status));
    signal(WTERMSIG(status), SIG_DFL);
    raise(WTERMSIG(status));
    sigprocmask(SIG_UNBLOCK, &fatal, NULL);
    _exit(128 + WTERMSIG(status));
}

/*
 * The stop is made pending before we look for later news. So the keeper's SIGCONT, which follows
 * its news, either comes with news that we see, or cancels or ends this stop.
 */
static void mirror_stop(int number)
{
    if (number == SIGSTOP) {
        if (!wrapper.keeper)
            raise(SIGSTOP);
        return;
    }
    sigset_t stop = only(number);
    signal(number, SIG_DFL);
    raise(number);
    struct pollfd news = {.fd = wrapper.channel, .events = POLLIN};
    if (poll(&news, 1, 0) > 0) {
        sigtimedwait(&stop, NULL, &(struct timespec){0});
        return;
    }
    sigprocmask(SIG_UNBLOCK, &stop, NULL);
    sigprocmask(SIG_BLOCK, &stop, NULL);
}

static void on_change(int status)
{
    if (WIFSTOPPED(status))
        mirror_stop(WSTOPSIG(status));
    if (WIFEXITED(status) || WIFSIGNALED(status)) {
        wrapper.job->status = status;
        wrapper.ended = true;
        witness_stop();
    }
}

static void announce_leftovers(const struct job_event *event)
{
    const struct job *job = wrapper.job;
    char which[64] = "";
    if (event->number)
        snprintf(which, sizeof(which), " (%s, pid %d%s)", event->example.comm, event->example.pid,
                 event->number > 1 ? ", and others" : "");
    cli_say("'%s' left %d process%s behind%s; its slot%s in '%s' stay%s held until %s",
            job->command[0], event->number, event->number == 1 ? "" : "es", which,
            sb_plural(job->lease_count), sb_handle_of(job->pool)->join.name,
            job->lease_count == 1 ? "s" : "", event->number == 1 ? "it is gone" : "they are gone");
}

static void on_keeper_gone(void)
{
    int status = 0;
    sb_close(&wrapper.channel);
    waitpid(wrapper.keeper, &status, 0); /* from here on, its children are ours */
    wrapper.keeper = 0;
    if (wrapper.ended && status == 0)
        exit_as_command_did();
    if (!wrapper.job->pid)
        cli_die("'%s' was not started", wrapper.job->command[0]);
}

static void hear_keeper(void)
{
    struct job_event event;
    if (read(wrapper.channel, &event, sizeof(event)) != sizeof(event)) {
        on_keeper_gone();
    } else if (event.kind == JOB_STARTED) {
        wrapper.job->pid = event.number;
        witness_start(wrapper.job); /* only now: whatever it gets, the command gets too */
        send(wrapper.channel, "", 1, MSG_NOSIGNAL);
    } else if (event.kind == JOB_CHANGED) {
        on_change(event.number);
    } else {
        announce_leftovers(&event);
        exit_as_command_did();
    }
}

/* With the keeper killed nobody else could follow leftovers, so then `run` waits for them. */
static void stand_in_for_keeper(void)
{
    int status = 0;
    pid_t changed = 0;
    while (!wrapper.ended &&
           (changed = waitpid(wrapper.job->pid, &status, WNOHANG | WUNTRACED)) > 0)
        on_change(status);
    if (changed < 0)
        cli_die("lost track of '%s'", wrapper.job->command[0]);
    if (!wrapper.ended)
        return;
    sigset_t interruptions = only(SIGINT);
    sigaddset(&interruptions, SIGTERM);
    sigprocmask(SIG_UNBLOCK, &interruptions, NULL);
    job_wind_up(wrapper.job, announce_leftovers);
    exit_as_command_did();
}

/* A command such as timeout(1) has left our process group, which in our place it would have led. */
static void signal_commands_own_group(int number)
{
    pid_t command = wrapper.job->pid;
    if (getpgrp() != getpid() || getpgid(command) != command)
        return;
    /* The keeper's session makes that group an orphan, and the kernel spares those a Ctrl-Z. */
    bool suspends = number == SIGTSTP && getsid(0) == getsid(getppid());
    kill(-command, suspends ? SIGSTOP : number);
}

static void pass_signal_on(void)
{
    struct signalfd_siginfo info;
    if (read(wrapper.signals, &info, sizeof(info)) != sizeof(info) || wrapper.ended)
        return;
    int number = (int)info.ssi_signo;
    if (number == SIGCHLD || (wrapper.keeper && (pid_t)info.ssi_pid == wrapper.keeper))
        return;
    pid_t command = wrapper.job->pid;
    /* One sent to us and then to our group, as by timeout(1), may have arrived as one. */
    bool may_be_ours_too =
        info.ssi_code != SI_KERNEL && getpgrp() != getpid() && getpgid(command) != getpgrp();
    if (witness_had_it_too(number) && !may_be_ours_too)
        signal_commands_own_group(number);
    else if (info.ssi_code == SI_QUEUE)
        sigqueue(command, number, (union sigval){.sival_ptr = (void *)(uintptr_t)info.ssi_ptr});
    else
        kill(command, number);
}

void job_run(struct job *job)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &job->signal_mask);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &job->on_child);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    job->wrapper = getpid();
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0 ||
        (wrapper.keeper = fork()) < 0)
        cli_die("cannot start '%s': %m", job->command[0]);
    if (wrapper.keeper == 0) {
        close(ends[0]);
        keeper_run(job, ends[1]);
    }
    wrapper.job = job;
    wrapper.channel = ends[0];
    close_all_but(STDERR_FILENO, wrapper.channel, sb_handle_of(job->pool)->lock_fd);
    wrapper.signals = signalfd(-1, &all, SFD_CLOEXEC);

    for (;;) {
        struct pollfd ready[] = {{.fd = wrapper.channel, .events = POLLIN},
                                 {.fd = job->pid ? wrapper.signals : -1, .events = POLLIN}};
        if (poll(ready, SB_LENGTH(ready), witness_relief_ms()) == 0)
            witness_relieve(wrapper.signals);
        else if (ready[0].revents)
            hear_keeper();
        else if (ready[1].revents)
            pass_signal_on();
        if (!wrapper.keeper)
            stand_in_for_keeper();
    }
}
