/* The locked operations on the word of slot `index`. Each drains the caller's store buffer. */

/* The caller takes the STEP. */
inline compare_exchange(expected, desired)
{
    d_step {
        ok = words[index] == (expected);
        words[index] = (ok -> (desired) : words[index]);
#if OWNERS
        drain(ME);
        if
        :: ok && sb_word_state(words[index]) != SB_FREE &&
           sb_word_state(words[index]) != SB_BIASED -> note_use()
        :: else
        fi
#endif
    }
}

/* The caller takes the STEP. */
inline set_wanted()
{
#if OWNERS
    d_step { drain(ME) }
#endif
    words[index] = words[index] | SB_WANTED
}

inline sb_slot_want()
{
    seen = 0;
    STEP;
    set_wanted();
    STEP;
    seen = words[index]
}
