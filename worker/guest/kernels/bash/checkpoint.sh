# shellcheck shell=bash
# Saves the shell's state as a script, which a fresh shell runs as a cell. Only builtins run, so nothing forks.

_sf_header='# sandfleet bash 1'

# Sets _sf_kept to the names of the cells' variables, including those that are declared but have no value.
_sf_list_variables() {
    builtin local _sf_line _sf_lines
    _sf_kept=()
    builtin declare -p >|/dev/fd/249
    builtin mapfile -t _sf_lines </dev/fd/249
    for _sf_line in "${_sf_lines[@]}"; do
        [[ ${_sf_line:0:9} == 'declare -' ]] || builtin continue
        _sf_line=${_sf_line:9:1024}
        _sf_line=${_sf_line#* }
        _sf_line=${_sf_line%%=*}
        case $_sf_line in
        BASH_ENV) _sf_kept+=("$_sf_line") ;;
        '' | *[!a-zA-Z0-9_]* | _ | _sf_* | BASH | BASH_* | BASHOPTS | BASHPID | COMP_WORDBREAKS | DIRSTACK) ;;
        EPOCHREALTIME | EPOCHSECONDS | EUID | FUNCNAME | GROUPS | HISTCMD | HOSTNAME | LINENO | PIPESTATUS | PPID) ;;
        PWD | RANDOM | SANDFLEET_DRIVERS | SECONDS | SHELLOPTS | SHLVL | SRANDOM | UID) ;;
        *) _sf_kept+=("$_sf_line") ;;
        esac
    done
}

_sf_print_functions() {
    builtin local _sf_line _sf_lines
    builtin declare -F >|/dev/fd/249
    builtin mapfile -t _sf_lines </dev/fd/249
    for _sf_line in "${_sf_lines[@]}"; do
        case ${_sf_line##* } in
        _sf_* | exit | trap) ;;
        *) builtin declare -f -- "${_sf_line##* }" && builtin printf 'builtin %s >/dev/null\n' "$_sf_line" ;;
        esac
    done
}

# The order keeps a cell's functions, aliases and options from changing how the rest is read.
_sf_print_state() {
    builtin local _sf_name _sf_kept _sf_options _sf_shopts
    builtin set +o >|/dev/fd/249
    builtin mapfile -t _sf_options </dev/fd/249
    builtin shopt -p >|/dev/fd/249
    builtin mapfile -t _sf_shopts </dev/fd/249
    builtin local -
    builtin set +aeuvx
    builtin shopt -u nocasematch
    builtin printf '%s\nshopt -s extglob\ncd -- %q\n_sf_forget\n' "$_sf_header" "${PWD:-.}"
    builtin umask -p
    _sf_list_variables
    for _sf_name in "${_sf_kept[@]}"; do
        builtin declare -p -- "$_sf_name"
    done
    _sf_print_functions
    builtin printf '{\n'
    builtin alias -p
    builtin printf 'builtin %s\n' "${_sf_shopts[@]}" "${_sf_options[@]}"
    [[ ${_sf_shopts[*]} != *'-s nocasematch'* ]] || builtin shopt -s nocasematch
    builtin printf '_sf_loaded=1\n}\n'
}

_sf_forget() {
    builtin local _sf_kept
    _sf_list_variables
    builtin unset -v "${_sf_kept[@]}"
}

# Usage: _sf_answer COUNT ERROR_NAME, after the command whose status it reports.
_sf_answer() {
    case $? in
    0) builtin printf '{"type":"done","count":%s,"exit_code":0,"lost":[]}\n' "$1" ;;
    *) builtin printf '{"type":"done","count":%s,"exit_code":1,"error":{"name":"%s","message":""}}\n' "$1" "$2" ;;
    esac >&254
}

_sf_save() {
    _sf_print_state >|"$2"
    _sf_answer "$1" SaveFailed
}

_sf_may_load() {
    builtin local _sf_line
    _sf_loaded=''
    builtin read -r _sf_line <"$1" && [[ $_sf_line == "$_sf_header" ]]
}

_sf_end_load() {
    [[ $_sf_loaded ]] && builtin true
    _sf_answer "$1" LoadFailed
}
