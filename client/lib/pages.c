#include "client/lib/pages.h"

#include <string.h>
#include <sys/syscall.h>

#include "common/madvise.h"
#include "common/retry.h"
#include "common/strerror.h"
#include "common/text.h"

struct span {
    char *start;
    size_t length;
};

/* One buffer on its way to new pages. */
struct renewal {
    const struct sb_bag *bag;
    uint32_t index;
    struct span buffer;
    uint32_t spare; /* SB_NONE if `saved` is private memory */
    char *saved;
};

/* Allocates the pages that cover it. EFAULT is what a touch would have raised as SIGBUS. */
static int reserve(struct span span)
{
    size_t before = (uintptr_t)span.start % (size_t)getpagesize();
    if (TEMP_FAILURE_RETRY(
            madvise(span.start - before, span.length + before, MADV_POPULATE_WRITE)) == 0)
        return 0;
    return errno == EFAULT ? -ENOSPC : -errno;
}

/* Takes whole pages out of the file, so that they read as zeroes. */
static int remove_pages(struct span span)
{
    int rc = madvise(span.start, span.length, MADV_REMOVE) < 0 ? -errno : 0;
    if (rc != -EINVAL)
        return rc;
    /* The program has locked its memory. The lock returns with the new pages. */
    syscall(SYS_munlock, span.start, span.length); /* sanitizers make munlock() do nothing */
    rc = madvise(span.start, span.length, MADV_REMOVE) < 0 ? -errno : 0;
    mlock2(span.start, span.length, MLOCK_ONFAULT);
    return rc;
}

static bool has_own_pages(struct span buffer)
{
    return buffer.length % (size_t)getpagesize() == 0;
}

/* For a buffer that is all zeroes. If there is too little room, the pages that it got are freed. */
static int reserve_empty(struct span buffer)
{
    int rc = reserve(buffer);
    if (rc < 0 && has_own_pages(buffer))
        remove_pages(buffer);
    return rc;
}

/* Empty if the buffer has no such chunk. */
static struct span chunk_of(struct span buffer, uint32_t chunk)
{
    size_t offset = (size_t)chunk * SB_SPARE_SIZE;
    if (offset >= buffer.length)
        return (struct span){buffer.start, 0};
    size_t rest = buffer.length - offset;
    return (struct span){buffer.start + offset, rest < SB_SPARE_SIZE ? rest : SB_SPARE_SIZE};
}

static void name_chunk(const struct renewal *renewal, uint32_t chunk)
{
    if (renewal->spare != SB_NONE)
        sb_spare_set_chunk(renewal->bag, renewal->spare, renewal->index, chunk);
}

static int restore_chunk(const struct renewal *renewal, uint32_t chunk)
{
    struct span span = chunk_of(renewal->buffer, chunk);
    int rc = reserve(span);
    if (rc < 0)
        return rc;
    memcpy(span.start, renewal->saved, span.length);
    name_chunk(renewal, SB_NONE);
    return 0;
}

static int renew_chunk(const struct renewal *renewal, uint32_t chunk)
{
    struct span span = chunk_of(renewal->buffer, chunk);
    memcpy(renewal->saved, span.start, span.length);
    name_chunk(renewal, chunk);
    int removed = remove_pages(span);
    int rc = restore_chunk(renewal, chunk);
    return rc < 0 ? rc : removed;
}

static void use_spare(struct renewal *renewal, uint32_t spare)
{
    renewal->spare = spare;
    renewal->saved = spare == SB_NONE ? NULL : renewal->bag->segment->spares.bytes[spare];
}

/* It is no failure if no spare is free, but it is one if there is no room for its pages. */
static int claim_spare(struct renewal *renewal)
{
    if (renewal->spare == SB_NONE)
        use_spare(renewal, sb_spare_claim(renewal->bag, renewal->index));
    if (renewal->spare == SB_NONE)
        return 0;
    int rc = reserve((struct span){renewal->saved, chunk_of(renewal->buffer, 0).length});
    if (rc < 0) {
        sb_spare_free(renewal->bag, renewal->spare);
        use_spare(renewal, SB_NONE);
    }
    return rc;
}

/*
 * A chunk in private memory is lost if this process dies, or if another takes the room of its old
 * pages. The second is likely on a full file system, so there a message waits for room instead.
 */
static int renew(struct renewal *renewal, bool is_message)
{
    use_spare(renewal, sb_spare_find(renewal->bag, renewal->index));
    uint32_t left = renewal->saved ? sb_spare_chunk(renewal->bag, renewal->spare) : SB_NONE;
    int rc = left == SB_NONE ? 0 : restore_chunk(renewal, left);
    if (rc == 0) /* the dead holder may not have got as far, and even reading a hole needs room */
        rc = reserve(renewal->buffer);
    if (rc < 0 || ((rc = claim_spare(renewal)) < 0 && is_message))
        return rc;
    SB_AUTO_FREE char *private_memory = renewal->saved ? NULL : malloc(SB_SPARE_SIZE);
    if (!renewal->saved && !(renewal->saved = private_memory))
        return -ENOMEM;
    rc = 0;
    for (uint32_t chunk = 0; rc == 0 && chunk_of(renewal->buffer, chunk).length; chunk++)
        rc = renew_chunk(renewal, chunk);
    renewal->saved = NULL;
    return rc == -EOPNOTSUPP ? 0 : rc; /* this file system cannot, so the old pages must do */
}

static int clear(struct span buffer)
{
    if (has_own_pages(buffer) && remove_pages(buffer) == 0)
        return reserve_empty(buffer);
    int rc = reserve(buffer);
    if (rc == 0)
        memset(buffer.start, 0, buffer.length);
    return rc;
}

static int make_ready(struct slotbag *pool, struct sb_grant grant, enum sb_pages pages)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    struct span buffer = {sb_slot_data(pool, grant.index), pool->stride};
    bool is_message = sb_word_decode(grant.word).is_message;
    if (pages != SB_PAGES_STALE)
        return grant.lease_flags & SB_FRESH ? reserve_empty(buffer) : reserve(buffer);
    /* It was zeroed as its lease ended, but I/O may have landed since. */
    if (grant.lease_flags & SB_FRESH || (!is_message && sb_rules(bag) & SB_RULES_WIPE))
        return clear(buffer);
    if (!has_own_pages(buffer))
        return reserve(buffer);
    return renew(&(struct renewal){.bag = bag, .index = grant.index, .buffer = buffer}, is_message);
}

int sb_pages_prepare(struct slotbag *pool, struct sb_grant *grant)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    if (!sb_word_decode(grant->word).is_message)
        grant->lease_flags &= ~(uint32_t)SB_CHECK_PAGES;
    enum sb_pages pages = sb_pages_of(&handle->bag, grant->index);
    bool never_reserved = grant->lease_flags & SB_FRESH &&
                          grant->index >= atomic_load(&sb_header(&handle->bag)->reserved_slots);
    if (pages == SB_PAGES_READY && !never_reserved)
        return 0;
    int rc = make_ready(pool, *grant, pages);
    if (rc < 0)
        return sb_fail(&sb_last_error, rc, "pool '%s': %s a buffer of %s: %s", handle->join.name,
                       rc == -ENOSPC ? "its file system has no room for" : "cannot get pages for",
                       sb_size_text(pool->size).text, strerrordesc_np(-rc));
    sb_pages_set(&handle->bag, grant->index, SB_PAGES_READY);
    return 0;
}
