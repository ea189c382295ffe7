inline sb_hint_set()
{
#ifdef HINTS
    STEP;
    hints = hints | BIT(index);
    STEP;
    hint_summary = true
#else
    skip
#endif
}

inline sb_hint_repair()
{
    if
    :: sb_word_state(seen) == SB_FREE || (sb_word_has_holder(seen) && !(seen & SB_WANTED)) ->
        sb_hint_set()
    :: else
    fi
}

inline is_free_else_clear()
{
    STEP;
    seen = words[index];
    if
    :: sb_word_state(seen) != SB_FREE ->
        seen = 0;
        STEP;
        hints = hints & ~BIT(index);
#ifndef BUG_HINT_CLEARED_UNWANTED
#if OWNERS
        STEP;
        if
        :: sb_word_state(words[index]) != SB_BIASED -> sb_slot_want()
        :: else
        fi;
#else
        sb_slot_want();
#endif
        if
        :: sb_word_state(seen) == SB_FREE -> sb_hint_set()
        :: else
        fi
#endif
    :: else
    fi;
    ok = sb_word_state(seen) == SB_FREE;
    seen = (ok -> seen : 0)
}

/* Gives `ok`, and with it `index` and `seen`. */
inline sb_hint_find()
{
    STEP;
    if
    :: hint_summary ->
        STEP;
        bits = hints;
        do
        :: bits && !ok ->
            index = FIRST(bits);
            bits = bits & (bits - 1);
            is_free_else_clear()
        :: else -> break
        od;
        bits = 0;
        if
        :: !ok ->
            index = 0;
            STEP;
            hint_summary = false;
            STEP;
            if
            :: hints -> STEP; hint_summary = true
            :: else
            fi
        :: else
        fi
    :: else
    fi
}
