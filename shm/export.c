#include "shm/export.h"

#include "shm/message.h"

static uint64_t moved(uint64_t word, enum sb_state state, uint32_t owner)
{
    return sb_word_moved(word, state, owner) | (word & SB_MESSAGE_BITS);
}

uint64_t sb_export(const struct sb_bag *bag, uint32_t index, uint64_t granted)
{
    if (!sb_begin_sending(bag, index, granted))
        return 0;
    uint64_t exported = (granted | SB_EXPORTED) + SB_GENERATION_ONE;
    if (sb_word_is_message(granted)) { /* or the two new generations would count as failures */
        struct sb_message_info info = sb_message_info_of(bag, index, granted);
        exported ^= SB_SECOND_HEADER;
        sb_message_write(bag, index, exported + SB_GENERATION_ONE, &info);
    }
    return sb_slot_move(bag, index, sb_word_sending(granted), exported)
               ? sb_word_generation(exported)
               : 0;
}

bool sb_import(const struct sb_bag *bag, uint32_t index, uint64_t generation, uint32_t member,
               struct sb_grant *grant)
{
    while (sb_has_word(bag, index)) {
        struct sb_word word = sb_read_word(bag, index);
        if (word.generation != generation ||
            !(word.is_exported || sb_word_is(word.lease, SB_QUEUED, SB_ORPHANED)))
            break;
        *grant = (struct sb_grant){.word = moved(word.lease, SB_HELD, member) + SB_GENERATION_ONE,
                                   .index = index};
        /* WANTED, since a waiter does not set it on an orphan. */
        if (sb_slot_move(bag, index, word.lease, grant->word | SB_WANTED))
            return true;
    }
    return false;
}

void sb_import_undo(const struct sb_bag *bag, struct sb_grant grant)
{
    sb_slot_move(bag, grant.index, grant.word,
                 moved(grant.word, SB_QUEUED, SB_ORPHANED) - SB_GENERATION_ONE);
}

void sb_export_orphan(const struct sb_bag *bag, uint32_t index, uint64_t exported)
{
    sb_slot_move(bag, index, exported, moved(exported, SB_QUEUED, SB_ORPHANED));
}

void sb_export_expire(const struct sb_bag *bag, uint32_t index)
{
    uint64_t word = sb_read_word(bag, index).lease;
    if (sb_word_is(word, SB_QUEUED, SB_ORPHANED))
        sb_slot_move(bag, index, word, moved(word, SB_QUEUED, SB_EXPIRED) + SB_GENERATION_ONE);
}
