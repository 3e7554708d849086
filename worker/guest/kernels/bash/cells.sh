# shellcheck shell=bash
# The bash kernel. For each cell the guest types three lines at this shell:
#
#   _sf_in COUNT; . CELL <&250 >&251 2>&252; _sf_out
#   _sf_end
#   _sf_end
#
# A cell runs at the top level, with no fork and inside no loop or function. It can end early in two ways:
# - `exit` and an interrupt make bash abandon the line that it is on, and go on with the next.
# - `set -e`, `set -u` and the like really end the shell, so its EXIT trap hands the state to a new one.
# The second _sf_end finishes the job if the cell's EXIT trap, which the first one runs, ends early in either way.

_sf_count='' _sf_running='' _sf_status=0 _sf_on_exit='' _sf_undo='' _sf_options=''

_sf_in() {
    builtin trap '{ _sf_interrupt; } 2>/dev/null' INT
    builtin trap '{ _sf_revive; } 2>/dev/null' EXIT
    _sf_count=$1 _sf_running=1
}

_sf_global() {
    builtin unset -v "$1"
    builtin printf -v "$1" %s "$2"
}

# Exports NAME=VALUE until the cell ends.
_sf_env() {
    builtin declare -p -- "$1" >|/dev/fd/249 2>/dev/null || builtin true
    builtin local _sf_before=''
    IFS='' builtin read -r -d '' _sf_before </dev/fd/249 || builtin true
    _sf_undo+="builtin unset -v $1; ${_sf_before/#declare/builtin declare -g}"$'\n'
    builtin unset -v "$1"
    builtin export "$1=$2"
}

# A script that compares $0 with BASH_SOURCE would find itself sourced, and do nothing. Other cells keep `bash`, so
# that `dirname "$0"` is the working directory.
_sf_as_script() {
    BASH_ARGV0=/dev/fd/253
    _sf_undo+=$'BASH_ARGV0=bash\n'
}

_sf_out() {
    _sf_status=$? _sf_running=''
}

_sf_return() {
    builtin return "$1"
}

_sf_end() {
    [[ $_sf_count ]] || builtin return 0
    builtin trap '' ERR # Ignore the trap, because bash would restore a removed one when this function returns.
    builtin trap - DEBUG RETURN
    [[ $_sf_options ]] && builtin set "-$_sf_options"
    _sf_options=''
    if [[ $_sf_on_exit ]]; then
        builtin set -- "$_sf_on_exit"
        _sf_on_exit='' _sf_running=1
        builtin eval "{ _sf_return $_sf_status && :; } 2>/dev/null; $1" <&250 >&251 2>&252 || builtin true
        _sf_running=''
    fi
    [[ -z $_sf_undo ]] || builtin eval "$_sf_undo" || builtin true
    builtin printf '{"type":"done","count":%s,"exit_code":%s}\n' "$_sf_count" "$_sf_status" >&254
    _sf_count='' _sf_undo=''
}

# Ends the cell with the status $1. `shift 1 1` has too many arguments, and that error makes bash unwind every function,
# loop and redirection, and drop the current line.
_sf_abandon() {
    _sf_status=$1 _sf_running=''
    [[ $- == *e* ]] && _sf_options=e
    builtin set +e
    builtin shift 1 1
}

_sf_interrupt() {
    [[ -z $_sf_running ]] || _sf_abandon 130
}

exit() {
    {
        builtin set -- "${1-$?}"
        if [[ ! $1 =~ ^[-+]?[0-9]+$ ]]; then
            builtin printf 'bash: exit: %s: numeric argument required\n' "$1" >&248
            builtin set -- 2
        fi
        [[ $BASHPID != "$$" ]] || _sf_abandon $((${1%%[0-9]*}10#${1#[-+]} & 255))
    } 248>&2 2>/dev/null
    builtin exit "$1"
}

# Wraps the builtin. A cell's EXIT trap is stored and run when the cell ends, because the kernel needs the real one.
trap() {
    { _sf_trap "$@"; } 248>&2 2>/dev/null
}

_sf_trap() {
    [[ ${1-} == -- ]] && builtin shift
    if [[ $# == 0 || $1 == -?* ]]; then
        # shellcheck disable=SC2064 # These are options, and no action.
        builtin trap "$@" 2>&248
        builtin return
    fi
    [[ $# == 1 ]] && builtin set -- - "$1"
    builtin local _sf_signal _sf_failed=0
    for _sf_signal in "${@:2}"; do
        case $BASHPID:${_sf_signal^^}:$1 in
        "$$":EXIT:- | "$$":0:-) _sf_on_exit='' ;;
        "$$":EXIT:* | "$$":0:*) _sf_on_exit=$1 ;;
        *:ERR:-) builtin trap '' ERR ;;
        *:RETURN:- | *:RETURN:) builtin trap - RETURN ;;
        *:RETURN:*) builtin trap "case \${FUNCNAME-} in trap | _sf_*) ;; *) $1"$'\n;; esac' RETURN ;;
        *) builtin trap -- "$1" "$_sf_signal" 2>&248 || _sf_failed=1 ;;
        esac
    done
    builtin return "$_sf_failed"
}

# Prints a script that makes a new shell like this one.
_sf_describe() {
    builtin local _sf_name _sf_names IFS=$' \t\n'
    builtin printf 'shopt -s extglob\nunset -v BASH_ENV\n'
    # shellcheck disable=SC2165,SC2167 # Both loops use one variable, since another local could hide a cell's variable.
    for _sf_name in {A..Z} {a..z} _; do
        builtin eval "_sf_names=(\"\${!$_sf_name@}\")"
        for _sf_name in "${_sf_names[@]}"; do
            case $_sf_name in
            BASH_ENV | BASH_XTRACEFD) builtin declare -p "$_sf_name" ;;
            BASH | BASH_* | BASHOPTS | BASHPID | COMP_WORDBREAKS | DIRSTACK | EPOCH*TIME | EPOCHSECONDS | EUID) ;;
            FUNCNAME | GROUPS | HISTCMD | IFS | LINENO | PIPESTATUS | PPID | RANDOM | SHELLOPTS | SRANDOM | UID) ;;
            _ | _sf_name | _sf_names) ;;
            *)
                builtin declare -p "$_sf_name"
                builtin export -n "${_sf_name?}" # It may be too large for an environment.
                ;;
            esac
        done
    done
    builtin declare -f
    builtin trap -p
    builtin alias -p
    builtin shopt -p
}

_sf_revive() {
    _sf_status=$? _sf_running=''
    [[ $_sf_count ]] || builtin return 0 # The guest has gone.
    builtin trap '' ERR
    builtin trap - DEBUG RETURN
    builtin set +o >|/dev/fd/253
    builtin set +aeuvx
    {
        _sf_describe
        builtin printf 'IFS=%q\n. /dev/fd/253\n' "${IFS-$' \t\n'}"
    } >|/dev/fd/249
    BASH_ENV=/dev/fd/249 builtin exec -a bash "$BASH" --noprofile --norc -s 0<&254 1>/dev/null 2>&1
}

declare -ft trap _sf_trap _sf_end _sf_revive
printf '{"type":"ready","interpreter":"bash %s"}\n' "${BASH_VERSION%%[^0-9.]*}" >&254
