/* slotbag top: asks for reports, reads keys, and has the screen drawn. */
#include <curses.h>

#include "client/cli/commands.h"
#include "client/cli/top/screen.h"
#include "client/cli/top/view.h"
#include "common/clock.h"
#include "common/quantity.h"

#define SHORTEST_INTERVAL_NS (10 * SB_MS)
#define LONGEST_INTERVAL_NS (3600 * SB_SECOND)
#define FIRST_INTERVAL_NS (250 * SB_MS) /* rates need a second report */
#define DAEMON_MS 1000
#define IDLE_RATIO 9 /* to a report's time, since a large report keeps the daemon from its work */
#define CTRL_L 12

static void keep_choice(struct view *view, uint64_t pool_id)
{
    for (size_t i = 0; i < view->trends.count; i++)
        if (view->trends.each[i].pool_id == pool_id)
            view->chosen = i;
    if (view->chosen >= view->trends.count)
        view->chosen = 0;
}

/* The pool with the oldest waiter is the likeliest reason for running `top`. */
static size_t most_stuck(const struct trends *trends)
{
    size_t worst = 0;
    for (size_t i = 0; i < trends->count; i++)
        if (trends->each[i].oldest_wait_ns > trends->each[worst].oldest_wait_ns)
            worst = i;
    return worst;
}

/* Starts no daemon, or `slotbag shutdown` would be undone by whoever is watching. */
static bool fetch(struct view *view, const char *pool)
{
    const struct query query = {SB_OP_STATUS, pool, DAEMON_MS, .never_start = true};
    struct reports reports;
    int rc = reports_fetch(&query, &reports, &view->trouble);
    if (rc == 0)
        view->trouble = reports.system_outage;
    view->stale = !reports.count;
    if (view->stale)
        return false;
    bool first = !view->trends.count;
    uint64_t chosen = first ? 0 : view->trends.each[view->chosen].pool_id;
    reports_free(&view->reports);
    view->reports = reports;
    view->reported_ns = sb_now_ns();
    trends_update(&view->trends, &view->reports, view->reported_ns);
    if (first)
        view->chosen = most_stuck(&view->trends);
    else
        keep_choice(view, chosen);
    return true;
}

/* Gives when to do it again. */
static int64_t update(struct view *view, const char *pool, int64_t interval_ns)
{
    int64_t began_ns = sb_now_ns();
    if (view->frozen || !fetch(view, pool))
        return sb_now_ns() + interval_ns;
    int64_t rest_ns = (sb_now_ns() - began_ns) * IDLE_RATIO;
    return began_ns + (rest_ns > interval_ns ? rest_ns : interval_ns);
}

static void choose(struct view *view, size_t index)
{
    if (index >= view->trends.count)
        return;
    view->chosen = index;
    view->page = 0;
}

/* False if the program should exit. */
static bool handle_key(struct view *view, int key)
{
    switch (key) {
    case KEY_UP:
    case 'k':
        choose(view, view->chosen - 1);
        break;
    case KEY_DOWN:
    case 'j':
        choose(view, view->chosen + 1);
        break;
    case KEY_HOME:
        choose(view, 0);
        break;
    case KEY_END:
        choose(view, view->trends.count - 1);
        break;
    case KEY_PPAGE:
        view->page -= view->page > 0;
        break;
    case KEY_NPAGE:
        view->page++;
        break;
    case ' ':
        view->frozen = !view->frozen;
        break;
    case CTRL_L:
        clearok(curscr, true);
        break;
    case ERR:
        return isatty(STDIN_FILENO); /* not once it has hung up */
    default:
        return key != 'q' && key != 'Q';
    }
    return true;
}

static int64_t read_interval(const char *text)
{
    uint64_t ns = 0;
    if (sb_parse_quantity(text, SB_SECONDS, &ns) < 0 || ns < SHORTEST_INTERVAL_NS ||
        ns > LONGEST_INTERVAL_NS)
        cli_die_of_usage("--interval: '%s' is not a time from 10ms to 1h", text);
    return (int64_t)ns;
}

int main(int argc, char **argv)
{
    (void)argc;
    const char *interval = "1s";
    const struct cli_option options[] = {{"interval", 'd', NULL, &interval}, {0}};
    const char *pool = cli_parse(
        &top_command, argv, &(struct cli_syntax){.options = options, .pool_is_optional = true});
    int64_t interval_ns = read_interval(interval);
    if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
        cli_die("top needs a terminal; `slotbag status` and `slotbag metrics` do not");
    if (!screen_open())
        cli_die("cannot draw on a terminal of this kind; check TERM");
    atexit(screen_close);

    static struct view view;
    int64_t due_ns =
        update(&view, pool, interval_ns < FIRST_INTERVAL_NS ? interval_ns : FIRST_INTERVAL_NS);
    do {
        if (sb_now_ns() >= due_ns)
            due_ns = update(&view, pool, interval_ns);
        view_draw(&view);
        int64_t left_ns = due_ns - sb_now_ns();
        timeout(left_ns > 0 ? (int)(left_ns / SB_MS) + 1 : 0);
    } while (handle_key(&view, getch()));
    return EXIT_SUCCESS;
}
