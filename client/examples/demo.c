/* Runs the worker example four times over in a pool of its own, and kills two of them. */
#include <ftw.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static char here[PATH_MAX];
static char directory[] = "/dev/shm/slotbag-demo-XXXXXX";
static int chatter[2];
static FILE *heard;

static double now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static pid_t start(const char *program, int output, char *const arguments[])
{
    char path[2 * PATH_MAX];
    snprintf(path, sizeof(path), "%s/%s", here, program);
    pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(output, STDOUT_FILENO);
        execv(path, arguments);
    }
    if (pid <= 0) {
        perror(path);
        _exit(1);
    }
    return pid;
}

static pid_t start_worker(char *name, char *rounds, char *work_ms)
{
    return start("worker", chatter[1], (char *[]){"worker", name, rounds, work_ms, NULL});
}

static bool succeeds(pid_t pid)
{
    int status = 0;
    return waitpid(pid, &status, 0) == pid && status == 0;
}

static bool slotbag(char *command)
{
    return succeeds(start("../bin/slotbag", STDOUT_FILENO, (char *[]){"slotbag", command, NULL}));
}

/* Shows what the workers say until one says this. Gives the time at which it was heard. */
static double hear(const char *words)
{
    for (char line[128]; fgets(line, sizeof(line), heard);) {
        double time_ms = now_ms();
        printf("    %s", line);
        if (strstr(line, words))
            return time_ms;
    }
    exit(1);
}

static int remove_file(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static void clean_up(void)
{
    slotbag("shutdown");
    nftw(directory, remove_file, 8, FTW_DEPTH | FTW_PHYS);
}

static void show_log(void)
{
    char line[PATH_MAX];
    snprintf(line, sizeof(line), "%s/daemon.log", directory);
    FILE *log = fopen(line, "re");
    while (log && fgets(line, sizeof(line), log))
        if (strstr(line, "killed"))
            printf("    %s", line);
    if (log)
        fclose(log);
}

int main(void)
{
    if (!realpath("/proc/self/exe", here) || !mkdtemp(directory) || pipe(chatter) < 0) {
        perror("demo");
        return 1;
    }
    dirname(here);
    heard = fdopen(chatter[0], "r");
    setenv("SLOTBAG_DIR", directory, 1);
    setlinebuf(stdout);
    atexit(clean_up);
    alarm(60);

    puts("Four workers share two buffers.");
    pid_t ada = start_worker("ada", "1", "60000");
    hear("ada has");
    pid_t bo = start_worker("bo", "2", "1500");
    hear("bo has");
    pid_t cy = start_worker("cy", "1", "60000");
    hear("cy waits");
    pid_t di = start_worker("di", "4", "300");
    hear("di waits");
    usleep(200000);

    puts("\n$ slotbag status");
    slotbag("status");

    printf("\nkill -9 cy (pid %d), who is first in line.\n", cy);
    kill(cy, SIGKILL);
    waitpid(cy, NULL, 0);
    printf("kill -9 ada (pid %d), who holds a buffer.\n", ada);
    double killed_ms = now_ms();
    kill(ada, SIGKILL);
    double back_ms = hear("whose holder died") - killed_ms;
    printf("The slot was back in use %.2f ms after the kill. The others go on:\n", back_ms);
    waitpid(ada, NULL, 0);
    hear("is done");
    hear("is done");

    puts("\nThe daemon's log:");
    show_log();
    return succeeds(bo) && succeeds(di) ? 0 : 1;
}
