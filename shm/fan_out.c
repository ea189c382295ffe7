#include "shm/fan_out.h"

/* sb_slot.parent: | the reference's generation 22 | its parent's 22 | its parent's index 20 | */
#define INDEX_BITS 20
#define GENERATION_BITS 22
#define GENERATION_MASK ((UINT64_C(1) << GENERATION_BITS) - 1)

#define REFERENCES_RESERVED_AT_ONCE 16u /* buffers' */

static uint64_t parent_field(uint64_t reference_word, uint32_t parent, uint64_t parent_word)
{
    return sb_word_generation(reference_word) << (INDEX_BITS + GENERATION_BITS) |
           (sb_word_generation(parent_word) & GENERATION_MASK) << INDEX_BITS | parent;
}

static uint32_t first_reference_of(const struct sb_bag *bag, uint32_t buffer)
{
    return bag->references.first + buffer * bag->references.per_buffer;
}

static int reserve_references(const struct sb_bag *bag, uint32_t buffer)
{
    _Atomic uint32_t *high_water = &bag->segment->queue_states.reference_high_water;
    uint32_t from = atomic_load(high_water);
    if (buffer < from)
        return 0;
    uint32_t to = sb_min(buffer + REFERENCES_RESERVED_AT_ONCE, sb_slot_count(bag));
    int rc =
        sb_reserve_pages(sb_slot_at(bag, first_reference_of(bag, from)),
                         (size_t)(to - from) * bag->references.per_buffer * sizeof(struct sb_slot));
    if (rc == 0)
        sb_raise(high_water, to); /* pairs with sb_reference_end() */
    return rc;
}

static uint32_t claim_references(const struct sb_bag *bag, uint32_t buffer, uint32_t member,
                                 struct sb_grant references[], uint32_t count)
{
    uint32_t claimed = 0;
    for (uint32_t reference = first_reference_of(bag, buffer),
                  end = first_reference_of(bag, buffer + 1);
         reference < end && claimed < count; reference++) {
        uint64_t seen = atomic_load(sb_word_at(bag, reference));
        uint64_t leaving = sb_word_moved(seen, SB_LEAVING, member) + SB_GENERATION_ONE;
        if (sb_word_state(seen) == SB_PARKED &&
            atomic_compare_exchange_strong(sb_word_at(bag, reference), &seen, leaving))
            references[claimed++] = (struct sb_grant){.word = leaving, .index = reference};
    }
    return claimed;
}

int sb_fan_out(const struct sb_bag *bag, struct sb_grant *sent, const uint32_t queues[],
               uint32_t count, const struct sb_message_info *info)
{
    uint32_t buffer = sb_buffer_index(bag, sent->index);
    int rc = count > bag->references.per_buffer ? -EMLINK : reserve_references(bag, buffer);
    if (rc < 0)
        return rc;
    if (!sb_begin_sending(bag, sent->index, sent->word))
        return -ESTALE;
    uint64_t leaving = sb_word_sending(sent->word);
    struct sb_grant references[SB_MAX_QUEUES];
    uint32_t claimed = claim_references(bag, buffer, sb_word_owner(leaving), references, count);
    rc = claimed < count ? -EMLINK : 0;
    struct sb_message_info each = *info;
    for (uint32_t i = 0; rc == 0 && i < count; i++) {
        each.queue = queues[i];
        rc = sb_queue_address(bag, references[i].index, references[i].word, &each);
        /* (F): pairs with the load in pending_parent(), after which the header is read. */
        atomic_store(&sb_slot_at(bag, references[i].index)->parent,
                     parent_field(references[i].word, sent->index, leaving));
        if (rc == 0 && sb_queue_refuses(bag, queues[i], sent->index, sent->word))
            rc = -EPIPE;
    }
    if (rc < 0) {
        for (uint32_t i = 0; i < claimed; i++)
            sb_reference_give_up(bag, references[i].index, references[i].word);
        sb_slot_move(bag, sent->index, leaving, sent->word);
        return rc;
    }
    sent->word = sb_word_moved(leaving, SB_QUEUED, SB_FANNED_OUT);
    sb_slot_move(bag, sent->index, leaving, sent->word);
    for (uint32_t i = 0; i < count; i++)
        sb_queue_commit(bag, references[i].index, references[i].word, queues[i]);
    return 0;
}

bool sb_reference_give_up(const struct sb_bag *bag, uint32_t reference, uint64_t word)
{
    return sb_word_is_out(word) &&
           sb_slot_move(bag, reference, word, sb_word_moved(word, SB_PARKED, 0));
}

/* 0 if one is in use. Else a sum that changes with each use. */
static uint64_t sum_unused(const struct sb_bag *bag, uint32_t buffer)
{
    uint64_t sum = 1;
    for (uint32_t reference = first_reference_of(bag, buffer),
                  end = first_reference_of(bag, buffer + 1);
         reference < end; reference++) {
        uint64_t word = atomic_load(sb_word_at(bag, reference)); /* (S) */
        if (sb_word_state(word) != SB_PARKED)
            return 0;
        sum += sb_word_generation(word);
    }
    return sum;
}

bool sb_references_take_buffer(const struct sb_bag *bag, uint32_t buffer, uint32_t member,
                               struct sb_grant *grant)
{
    uint64_t word = atomic_load(sb_word_at(bag, buffer)) & ~SB_SLOW_BITS;
    if (!sb_word_is(word, SB_QUEUED, SB_FANNED_OUT) ||
        first_reference_of(bag, buffer) >= sb_reference_end(bag))
        return false;
    /* One pass could miss a reference that a later one, now given up, has fanned out to. */
    uint64_t sum = sum_unused(bag, buffer);
    if (!sum || sum != sum_unused(bag, buffer))
        return false;
    uint64_t taken = member == SB_NONE ? sb_word_moved(word, SB_QUEUED, SB_TAKEN_BACK)
                                       : sb_word_moved(word, SB_HELD, member) + SB_GENERATION_ONE;
    *grant = (struct sb_grant){.word = taken, .index = buffer};
    return sb_slot_move(bag, buffer, word,
                        taken | SB_WANTED); /* a waiter skips a FANNED_OUT word */
}

/* Whether this reference is between steps 2 and 4. */
static bool pending_parent(const struct sb_bag *bag, uint32_t reference, uint64_t word,
                           uint64_t *parent)
{
    if (!sb_is_reference(bag, reference) || sb_word_state(word) != SB_LEAVING)
        return false;
    *parent = atomic_load(&sb_slot_at(bag, reference)->parent);
    return (*parent ^ parent_field(word, 0, 0)) >> (INDEX_BITS + GENERATION_BITS) == 0;
}

uint32_t sb_reference_pending_queue(const struct sb_bag *bag, uint32_t reference, uint64_t word)
{
    return pending_parent(bag, reference, word, &(uint64_t){0})
               ? sb_message_info_of(bag, reference, sb_word_queued(word, 0)).queue
               : SB_NONE;
}

bool sb_reference_complete(const struct sb_bag *bag, uint32_t reference)
{
    uint64_t word = atomic_load(sb_word_at(bag, reference)) & ~SB_SLOW_BITS;
    uint64_t field = 0;
    if (!pending_parent(bag, reference, word, &field))
        return false;
    uint32_t parent = (uint32_t)field % SB_MAX_SLOTS;
    uint64_t parent_word = sb_has_word(bag, parent) ? atomic_load(sb_word_at(bag, parent)) : 0;
    uint32_t queue = sb_reference_pending_queue(bag, reference, word);
    if (!sb_word_is(parent_word, SB_QUEUED, SB_FANNED_OUT) ||
        field != parent_field(word, parent, parent_word) || queue >= bag->queue_count)
        return false;
    sb_queue_commit(bag, reference, word, queue);
    return true;
}

void sb_references_complete(const struct sb_bag *bag)
{
    uint32_t pushes = 0;
    for (uint32_t first = sb_reference_first(bag), end = sb_reference_end(bag);
         first < end && pushes < SB_MAX_MEMBERS; first += bag->references.per_buffer) {
        /* Parents first: the references of one that commits later are left for the next time. */
        uint64_t words[2 * SB_MAX_QUEUES];
        for (uint32_t i = 0; i < bag->references.per_buffer; i++)
            words[i] = atomic_load(sb_word_at(bag, first + i)) & ~SB_SLOW_BITS;
        for (uint32_t i = 0; i < bag->references.per_buffer; i++)
            pushes += sb_reference_complete(bag, first + i);
        for (uint32_t i = 0; i < bag->references.per_buffer; i++)
            if (sb_word_is(words[i], SB_QUEUED, SB_FANNED_OUT))
                sb_reference_give_up(bag, first + i, words[i]);
    }
}

uint64_t sb_reference_lease_word(const struct sb_bag *bag, struct sb_grant grant)
{
    uint32_t which = (grant.index - bag->references.first) % bag->references.per_buffer;
    return sb_word_moved(grant.word, SB_HELD, which) | (grant.word & SB_MESSAGE_BITS) |
           SB_STATE_MASK;
}

struct sb_grant sb_reference_of_lease(const struct sb_bag *bag, struct sb_grant lease,
                                      uint32_t member)
{
    uint32_t reference = first_reference_of(bag, lease.index) + sb_word_owner(lease.word);
    if (sb_is_reference_lease(lease.word) && sb_is_reference(bag, reference) &&
        sb_has_word(bag, reference)) {
        lease.index = reference;
        lease.word = sb_word_moved(lease.word, SB_HELD, member) | (lease.word & SB_MESSAGE_BITS);
    }
    return lease;
}
