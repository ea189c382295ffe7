/* | generation:5 | MESSAGE | SECOND_HEADER | owner:3 | RECALL | WANTED | state:3 | */
#define SB_PARKED 0
#define SB_FREE 1
#define SB_HELD 2
#define SB_OFFERED 3
#define SB_LEAVING 4
#define SB_QUEUED 5
#define SB_BIASED 6

#define SB_WANTED 8
#define SB_RECALL 16
#define SB_SLOW_BITS (SB_WANTED | SB_RECALL)
#define SB_OWNER_SHIFT 5
#define SB_SECOND_HEADER 256
#define SB_MESSAGE 512
#define SB_REDELIVERED SB_MESSAGE /* in a queued word */
#define SB_GENERATION_ONE 1024
#define SB_NONE 7

#define sb_word_state(word) ((word) & 7)
#define sb_word_owner(word) ((word) >> SB_OWNER_SHIFT & 7)
#define sb_word_is(word, state, owner) \
    (sb_word_state(word) == (state) && sb_word_owner(word) == (owner))
#define sb_word_has_holder(word) \
    (sb_word_state(word) == SB_HELD || sb_word_state(word) == SB_LEAVING)
#define sb_word_is_out(word) (sb_word_has_holder(word) || sb_word_state(word) == SB_QUEUED)
#define sb_word_moved(word, state, owner) \
    ((word) & ~(SB_GENERATION_ONE - 1) | (owner) << SB_OWNER_SHIFT | (state))
#define sb_word_returned(word) sb_word_moved(word, SB_FREE, 0)
#define sb_word_granted(word, member) (sb_word_moved(word, SB_HELD, member) + SB_GENERATION_ONE)
