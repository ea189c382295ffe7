# shellcheck shell=bash
# Commands, options, pools and their values all come from slotbag itself, so this cannot fall behind it.

_slotbag() {
    local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} words i
    for ((i = 2; i < COMP_CWORD; i++)); do
        if [[ ${COMP_WORDS[i]} == -- ]]; then
            declare -F _command_offset > /dev/null && _command_offset $((i + 1))
            return
        fi
    done
    if ((COMP_CWORD == 1)); then
        words=$(slotbag --words)
    elif [[ $word == -* ]]; then
        words=$(slotbag "${COMP_WORDS[1]}" --help 2> /dev/null | grep -oE -- '--[a-z][a-z-]+')
    elif [[ $before == --unset || $COMP_CWORD == 3 && $before != -* ]]; then
        words=$(slotbag --words "${COMP_WORDS[1]}" "$before" 2> /dev/null)
    elif [[ $before == --* ]]; then
        words=$(slotbag "${COMP_WORDS[1]}" --help 2> /dev/null |
            sed -nE "s/.* ${before//[^a-z-]/} ([a-z]+(\|[a-z]+)+).*/\1/p" | tr '|' ' ')
    elif ((COMP_CWORD == 2)); then
        words=$(slotbag --words "${COMP_WORDS[1]}" 2> /dev/null)
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word" | sort -u)
}

complete -F _slotbag slotbag
