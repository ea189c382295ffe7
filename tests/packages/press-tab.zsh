# Usage: zsh -f tests/packages/press-tab.zsh LINE
# Prints what the line becomes when Tab is pressed in a real zsh, which needs a terminal for that.
zmodload zsh/zpty
export SETUP='
    fpath=(client/cli/completion $fpath)
    autoload -U compinit && compinit -u -D
    report() { print -r -- "<<$BUFFER>>" }
    zle -N report && bindkey "^G" report
    TMOUT=60 PS1=listening'
zpty shell TERM=dumb zsh -f -i
zpty -w shell 'eval $SETUP'
zpty -r shell said '*listening*'
zpty -wn shell "$1"$'\t\C-g'
zpty -r shell said '*<<*>>*'
zpty -d shell
print -r -- "${${said##*<<}%%>>*}"
