#include "client/lib/windows.h"

#include <string.h>
#include <sys/syscall.h>

#include "client/lib/fork_guard.h"
#include "client/lib/handle.h"
#include "common/madvise.h"
#include "common/retry.h"

#define MAX_IDLE 16384 /* of each kind in a process, which by default may have 65,530 mappings */
#define HUGE_PAGE ((size_t)2 << 20)
#define WRITABLE (PROT_READ | PROT_WRITE)

/* Windows that nobody uses. It has two places for each buffer, writable and read-only. */
struct table {
    struct sb_window **windows;
    size_t places;
    size_t *total; /* in all the tables of its kind */
};

struct sb_windows {
    struct slotbag *pool;
    /* A private mapping of the first buffer, from which others are made without a descriptor. */
    void *private_page;
    struct table closed;     /* without a lock, since opens and closes are one at a time */
    struct table successors; /* of detached windows, from any thread; under the fork guard */
};

static size_t total_closed;
static size_t total_successors;

static size_t whole_pages(size_t bytes)
{
    size_t page = (size_t)getpagesize();
    return (bytes + page - 1) / page * page;
}

static size_t offset_in_page(const void *address)
{
    return (uintptr_t)address % (size_t)getpagesize();
}

static char *pages_of(const struct sb_window *window)
{
    return window->data - offset_in_page(window->data);
}

/* The length of the pages that views can reach. */
static size_t viewed_length(const struct sb_window *window)
{
    return whole_pages(offset_in_page(window->data) + (window->extent ? window->extent : 1));
}

static int fail_to_map(const char *what)
{
    const char *hint = errno == ENOMEM ? " (each needs a mapping: see vm.max_map_count)" : "";
    return sb_fail_errno(&sb_last_error, "cannot %s%s", what, hint);
}

int sb_windows_new(struct slotbag *pool, int data_fd, struct sb_windows **windows)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    struct sb_windows *made = calloc(1, sizeof(*made));
    void *page = made ? mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE, data_fd,
                             (off_t)handle->first_join.data_offset)
                      : MAP_FAILED;
    if (page == MAP_FAILED) {
        free(made);
        return sb_fail_errno(&sb_last_error, "cannot map the slots of '%s'", handle->join.name);
    }
    syscall(SYS_munlock, page, 1); /* a locked mapping would be copied before it is in place */
    *made = (struct sb_windows){.pool = pool,
                                .private_page = page,
                                .closed.total = &total_closed,
                                .successors.total = &total_successors};
    *windows = made;
    return 0;
}

static void destroy(struct sb_window *window)
{
    munmap(pages_of(window), window->length);
    free(window);
}

static struct sb_window *take(struct table *table, size_t place)
{
    struct sb_window *window = place < table->places ? table->windows[place] : NULL;
    if (window) {
        table->windows[place] = NULL;
        --*table->total;
    }
    return window;
}

static bool has_place(struct table *table, size_t place)
{
    if (place < table->places)
        return !table->windows[place];
    size_t places = 2 * (place + 1);
    struct sb_window **windows = reallocarray(table->windows, places, sizeof(struct sb_window *));
    if (!windows)
        return false;
    while (table->places < places)
        windows[table->places++] = NULL;
    table->windows = windows;
    return true;
}

static void keep(struct table *table, struct sb_window *window)
{
    if (*table->total < MAX_IDLE && has_place(table, window->place)) {
        table->windows[window->place] = window;
        ++*table->total;
    } else {
        destroy(window);
    }
}

static void free_table(struct table *table)
{
    for (size_t place = 0; place < table->places; place++) {
        struct sb_window *window = take(table, place);
        if (window)
            destroy(window);
    }
    free(table->windows);
}

void sb_windows_free(struct sb_windows *windows)
{
    if (!windows)
        return;
    free_table(&windows->closed);
    sb_fork_guard_lock();
    free_table(&windows->successors);
    sb_fork_guard_unlock();
    munmap(windows->private_page, 1);
    free(windows);
}

static struct sb_window *take_idle(struct sb_windows *windows, size_t place)
{
    struct sb_window *window = take(&windows->closed, place);
    if (!window) {
        sb_fork_guard_lock();
        window = take(&windows->successors, place);
        sb_fork_guard_unlock();
    }
    return window;
}

static struct sb_window *map_window(struct sb_windows *windows, char *buffer, size_t index)
{
    struct sb_window *window = malloc(sizeof(*window));
    size_t before = offset_in_page(buffer);
    size_t length = whole_pages(before + windows->pool->size);
    /* An old size of 0 makes a second mapping of the same pages. */
    char *pages = window ? mremap(buffer - before, 0, length, MREMAP_MAYMOVE) : MAP_FAILED;
    if (pages == MAP_FAILED) {
        free(window);
        return NULL;
    }
    *window = (struct sb_window){.data = pages + before,
                                 .windows = windows,
                                 .offset = index * windows->pool->stride - before,
                                 .length = length};
    return window;
}

int sb_window_open(struct sb_windows *windows, const struct slotbag_lease *lease,
                   struct sb_window **window)
{
    size_t place = 2 * (size_t)lease->index + ((lease->flags & SLOTBAG_READ_ONLY) != 0);
    struct sb_window *opened = take_idle(windows, place);
    if (!opened && !(opened = map_window(windows, lease->data, lease->index)))
        return fail_to_map("make a view of a buffer");
    opened->place = place;
    opened->extent = 0;
    opened->has_lingered = false;
    *window = opened;
    return 0;
}

void sb_window_extend(struct sb_window *window, const struct slotbag_lease *lease, size_t extent)
{
    size_t from = window->extent;
    if (extent <= from)
        return;
    if (window->is_detached)
        memcpy(window->data + from, (const char *)lease->data + from, extent - from);
    window->extent = extent;
}

static void drop_fork_copy(struct sb_window *window)
{
    if (window->fork_copy)
        munmap(window->fork_copy, window->length);
    window->fork_copy = NULL;
}

void sb_window_close(struct sb_window *window)
{
    drop_fork_copy(window);
    if (window->is_detached || window->began_to_detach)
        destroy(window);
    else
        keep(&window->windows->closed, window);
}

/* The buffer's next window takes this one's page tables, and so is spared a fault for each page. */
static void keep_page_tables(const struct sb_window *window)
{
    struct sb_window *next = malloc(sizeof(*next));
    char *pages = next ? mremap(pages_of(window), window->length, window->length,
                                MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL)
                       : MAP_FAILED;
    if (pages == MAP_FAILED) {
        free(next);
        return;
    }
    *next = (struct sb_window){.data = pages + offset_in_page(window->data),
                               .windows = window->windows,
                               .place = window->place,
                               .offset = window->offset,
                               .length = window->length};
    sb_fork_guard_lock();
    keep(&window->windows->successors, next);
    sb_fork_guard_unlock();
}

/* Private memory that can be moved to `destination` without splitting its huge pages. */
static char *map_for(const char *destination, size_t length)
{
    size_t slack = length < HUGE_PAGE ? 0 : HUGE_PAGE;
    char *area = mmap(NULL, length + slack, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED || !slack)
        return area;
    size_t before = ((uintptr_t)destination - (uintptr_t)area) % HUGE_PAGE;
    if (before)
        munmap(area, before);
    munmap(area + before + length, slack - before);
    madvise(area + before, length, MADV_HUGEPAGE);
    return area + before;
}

static void *copy_of(const struct sb_window *window)
{
    char *copy = map_for(pages_of(window), window->length);
    if (copy == MAP_FAILED)
        return NULL;
    madvise(copy, viewed_length(window), MADV_POPULATE_WRITE);
    memcpy(copy + offset_in_page(window->data), window->data, window->extent);
    return copy;
}

/* In one step, so that another thread sees the old pages or the new, and never a gap. */
static bool replace_pages(struct sb_window *window, void *pages)
{
    if (mremap(pages, window->length, window->length, MREMAP_MAYMOVE | MREMAP_FIXED,
               pages_of(window)) == MAP_FAILED) {
        munmap(pages, window->length);
        return false;
    }
    window->is_detached = true;
    return true;
}

/* A private mapping of the window's part of the file, or NULL. */
static void *map_privately(const struct sb_window *window)
{
    size_t page = (size_t)getpagesize();
    char *first =
        mremap(window->windows->private_page, page, page, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);
    if (first == MAP_FAILED)
        return NULL;
    char *all = mremap(first, page, window->offset + window->length, MREMAP_MAYMOVE);
    if (all == MAP_FAILED) {
        munmap(first, page);
        return NULL;
    }
    if (window->offset)
        munmap(all, window->offset);
    if (mprotect(all + window->offset, window->length, WRITABLE) == 0)
        return all + window->offset;
    munmap(all + window->offset, window->length);
    return NULL;
}

/*
 * To copy and then replace the pages would lose what another thread writes in between. So a private
 * mapping of the same file replaces them first, and the kernel then copies each page as if it had
 * been written to. A write lands either in the file before its page is copied, or in the copy.
 */
int sb_window_detach(struct sb_window *window, bool no_writers)
{
    window->began_to_detach = true;
    if (!window->is_detached) {
        void *pages = no_writers ? copy_of(window) : map_privately(window);
        if (pages)
            keep_page_tables(window);
        if (!pages || !replace_pages(window, pages))
            return fail_to_map("copy a view");
    }
    if (TEMP_FAILURE_RETRY(madvise(pages_of(window), viewed_length(window), MADV_POPULATE_WRITE)))
        return sb_fail_errno(&sb_last_error, "cannot copy a view");
    return 0;
}

void sb_window_write_back(const struct sb_window *window, const struct slotbag_lease *lease)
{
    if (window->is_detached && !(lease->flags & SLOTBAG_READ_ONLY))
        memcpy(lease->data, window->data, window->extent);
}

/* Those that linger are detached by the fork itself; see lingering.c. */
void sb_window_before_fork(struct sb_window *window)
{
    if (!window->has_lingered && !window->is_detached && !window->fork_copy)
        window->fork_copy = copy_of(window);
}

void sb_window_after_fork_in_parent(struct sb_window *window)
{
    drop_fork_copy(window);
}

/* If there was no memory for a copy, the view has zeroes. */
int sb_window_after_fork_in_child(struct sb_window *window)
{
    if (window->is_detached) {
        drop_fork_copy(window);
        return 0;
    }
    void *pages = window->fork_copy ? window->fork_copy : map_for(pages_of(window), window->length);
    window->fork_copy = NULL;
    return pages != MAP_FAILED && replace_pages(window, pages) ? 0 : fail_to_map("copy a view");
}
