# shellcheck shell=bash disable=SC2154 # scripts/brokers defines $install_dir and $state_dir.

redis_install() { redis_common_install redis-server 8.8.0; }
redis_start() { redis_common_start; }
redis_is_ready() { redis_common_is_ready; }
redis_print_env() { redis_common_print_env REDIS; }

# The functions below are shared with Valkey.

readonly REDIS_PY_VERSION=8.2.1

# Consignor needs the stream commands of Redis 6.2.
redis_common_is_supported() {
    [[ $("$1" --version 2>/dev/null) =~ v=([0-9]+)\.([0-9]+) ]] &&
        ((BASH_REMATCH[1] * 100 + BASH_REMATCH[2] >= 602))
}

# redis_common_install PROGRAM VERSION
redis_common_install() {
    local program
    if ! program=$(command -v "$1") || ! redis_common_is_supported "$program"; then
        install_conda_package "$1" "$2"
        program=$install_dir/$1-$2/bin/$1
    fi
    echo "$program" >"$state_dir/program"
    # A third-party client, for the interoperability tests.
    local dir=$install_dir/redis-py-$REDIS_PY_VERSION
    [[ -e $dir/.installed ]] || require_program python3 "install Python 3 with its venv module (Debian: python3-venv)"
    install_once "$dir" redis_fetch_python_client "$dir"
}

redis_fetch_python_client() {
    python3 -m venv "$1" && "$1/bin/pip" install "redis==$REDIS_PY_VERSION"
}

redis_common_start() {
    local options=(--dir "$state_dir/data" --save '')
    if is_chaos_mode; then options+=(--appendonly yes --appendfsync always); fi
    reserve_port client
    launch_process "$(<"$state_dir/program")" --bind 127.0.0.1 --port "$(get_port client)" "${options[@]}"
}

redis_common_is_ready() (
    exec 3<>"/dev/tcp/127.0.0.1/$(get_port client)" || return
    printf 'PING\r\n' >&3
    read -r -t 2 reply <&3 && [[ $reply == +PONG* ]]
)

redis_common_print_env() {
    print_export "CONSIGNOR_$1_URL" "redis://127.0.0.1:$(get_port client)"
    print_export "CONSIGNOR_$1_SERVER" "$(<"$state_dir/program")"
    print_export "CONSIGNOR_$1_PYTHON" "$install_dir/redis-py-$REDIS_PY_VERSION/bin/python"
}
