# shellcheck shell=bash disable=SC2154 # scripts/brokers defines $install_dir and $state_dir.

readonly NATS_VERSION=2.15.3 NATS_PY_VERSION=2.16.0

# The tests use fast ingest, which needs NATS 2.14.
nats_is_supported() {
    [[ $("$1" --version 2>/dev/null) =~ v([0-9]+)\.([0-9]+) ]] &&
        ((BASH_REMATCH[1] * 100 + BASH_REMATCH[2] >= 214))
}

nats_install() {
    local program prefix=$install_dir/nats-server-$NATS_VERSION
    if ! program=$(command -v nats-server) || ! nats_is_supported "$program"; then
        [[ -e $prefix/.installed ]] ||
            require_program go "get it from your package manager or https://go.dev/dl, or put nats-server on PATH"
        install_once "$prefix" env GOBIN="$prefix" go install "github.com/nats-io/nats-server/v2@v$NATS_VERSION"
        program=$prefix/nats-server
    fi
    echo "$program" >"$state_dir/program"
    install_python_package nats-py "$NATS_PY_VERSION"
}

nats_start() {
    local options=(--jetstream --store_dir "$state_dir/data")
    if is_chaos_mode; then
        # `always` syncs once per message, which would take 15 minutes for a million messages.
        echo 'jetstream { sync_interval: "1s" }' >"$state_dir/nats.conf"
        options+=(--config "$state_dir/nats.conf")
    fi
    reserve_port client
    launch_process "$(<"$state_dir/program")" --addr 127.0.0.1 --port "$(get_port client)" "${options[@]}"
}

# The server listens only once JetStream is ready.
nats_is_ready() (
    exec 3<>"/dev/tcp/127.0.0.1/$(get_port client)" || return
    read -r -t 2 greeting <&3 && [[ $greeting == INFO* ]]
)

nats_print_env() {
    print_export CONSIGNOR_NATS_URL "nats://127.0.0.1:$(get_port client)"
    print_export CONSIGNOR_NATS_PYTHON "$install_dir/nats-py-$NATS_PY_VERSION/bin/python"
    print_export CONSIGNOR_NATS_SERVER "$(<"$state_dir/program")"
}
