# shellcheck shell=bash
# Completion for madtun, which computes the candidates from its command table.

_madtun() {
    local program=${1/#\~\//$HOME/} prefix=${COMP_WORDS[COMP_CWORD]} lines
    mapfile -t lines < <("$program" --complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
    case ${lines[0]-} in
    files)
        mapfile -t COMPREPLY < <(compgen -f -- "$prefix")
        compopt -o filenames -o default 2>/dev/null
        ;;
    programs)
        mapfile -t COMPREPLY < <(compgen -c -- "$prefix")
        compopt -o default 2>/dev/null
        ;;
    *) COMPREPLY=("${lines[@]:1}") ;;
    esac
    return 0
}
complete -F _madtun madtun
