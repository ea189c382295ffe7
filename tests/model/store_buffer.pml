/*
 * An owner's plain stores to its seat wait in its processor's store buffer, as on x86. The owner
 * reads its own newest store, and others read memory. Every other store in the protocol is locked.
 *
 * The oldest store may reach memory at any moment, as at a context switch. Only a read of a seat
 * can tell, so that choice is made at the read.
 */
#define BUFFER_SIZE (2 * ROUNDS)

/* What a thread keeps about its bias, of which it has one at most; and its processor's buffer. */
typedef sb_bias {
    short biased_word; /* 0 if it has none */
    byte slot_index;
    byte buffered;
    short buffer[BUFFER_SIZE]
};

sb_bias biases[OWNERS];
hidden byte drained, moved;

#define IS_OWNER (_pid >= 1 && _pid <= OWNERS)
#define own_bias biases[_pid - 1]
#define word_seen_by(bias) \
    (bias.buffered -> bias.buffer[bias.buffered - 1] : sb_seat_of(bias.biased_word).seat_word)

/* This and the next are for use within a d_step. */
inline drain_oldest(bias)
{
    sb_seat_of(bias.biased_word).seat_word = bias.buffer[0];
    for (moved : 1 .. BUFFER_SIZE - 1) {
        bias.buffer[moved - 1] = bias.buffer[moved]
    }
    bias.buffer[BUFFER_SIZE - 1] = 0;
    bias.buffered--
}

inline drain(whose)
{
    for (drained : 0 .. OWNERS - 1) {
        do
        :: whose & BIT(drained + 1) && biases[drained].buffered -> drain_oldest(biases[drained])
        :: else -> break
        od
    }
    skip
}

#define EVERYONE 255

inline store_in_seat(word)
{
    d_step {
        own_bias.buffer[own_bias.buffered] = word;
        own_bias.buffered++
    }
}

#define MAY_DRAIN(n, seat) \
    :: biases[n].buffered && sb_word_owner(biases[n].biased_word) == seat && _pid != n + 1 -> \
        d_step { drain_oldest(biases[n]) }

/* The caller takes the STEP. Gives `next`. */
inline load_seat_word(seat)
{
    do
    MAY_DRAIN(0, seat)
#if OWNERS > 1
    MAY_DRAIN(1, seat)
#endif
    :: break
    od;
    next = (IS_OWNER && own_bias.buffered && sb_word_owner(own_bias.biased_word) == seat ->
            word_seen_by(own_bias) : seats[seat].seat_word)
}
