# shellcheck shell=bash disable=SC2154 # scripts/brokers defines $action, $install_dir and $state_dir.
# PostgreSQL, for the outbox. It does not run as root, so root runs it as `nobody`. Its programs and data are then
# outside root's home directory, which `nobody` cannot access.

readonly POSTGRES_VERSION=18.6

postgres_is_supported() {
    [[ $("$1" --version 2>/dev/null) =~ \)\ ([0-9]+) ]] && ((BASH_REMATCH[1] >= 15))
}

postgres_install() {
    local program install_dir=$install_dir
    if ((EUID == 0)); then
        require_program setpriv "install util-linux, or run this as a non-root user"
        install_dir=/var/cache/consignor
    fi
    if ! program=$(command -v postgres) || ! postgres_is_supported "$program"; then
        install_conda_package postgresql "$POSTGRES_VERSION"
        program=$install_dir/postgresql-$POSTGRES_VERSION/bin/postgres
    fi
    dirname "$(realpath "$program")" >"$state_dir/programs"
}

postgres_start() {
    local programs cluster=$state_dir/data/cluster as_owner=(env)
    programs=$(<"$state_dir/programs")
    if ((EUID == 0)); then
        as_owner=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups env -C /)
        if [[ ! -e $cluster ]]; then
            postgres_remove_external_data
            mktemp -d /var/tmp/consignor-postgres.XXXXXX >"$state_dir/outside"
            chown nobody "$(<"$state_dir/outside")"
            ln -s "$(<"$state_dir/outside")" "$cluster"
        fi
        cluster=$(<"$state_dir/outside")
    fi
    if [[ ! -e $cluster/PG_VERSION ]]; then
        "${as_owner[@]}" "$programs/initdb" -D "$cluster" -U postgres -A trust -E UTF8 --no-locale --no-sync \
            >>"$state_dir/log" 2>&1 || exit_with_log "initdb failed" "$state_dir/log"
    fi
    reserve_port client
    # PostgreSQL would treat a killed but unreaped server as the live owner of this lock file.
    rm -f "$cluster/postmaster.pid"
    launch_process "${as_owner[@]}" "$programs/postgres" -D "$cluster" -h 127.0.0.1 -p "$(get_port client)" -k '' \
        -c max_connections=200
}

postgres_is_ready() {
    "$(<"$state_dir/programs")/pg_isready" -q -h 127.0.0.1 -p "$(get_port client)" -U postgres
}

postgres_print_env() {
    print_export CONSIGNOR_POSTGRES_URL "postgres://postgres@127.0.0.1:$(get_port client)/postgres"
    print_export CONSIGNOR_POSTGRES_PROGRAMS "$(<"$state_dir/programs")"
}

# A killed server's children exit on their own, and must do so before a new server uses the data directory. They are
# identified by having that directory as their working directory.
postgres_stop() {
    local process deadline=$((SECONDS + STOP_TIMEOUT_SECONDS))
    for process in /proc/[0-9]*; do
        while [[ $process/cwd -ef $state_dir/data/cluster ]] && ((SECONDS < deadline)); do sleep 0.1; done
    done
    if [[ $action == down ]]; then postgres_remove_external_data; fi
}

postgres_remove_external_data() {
    if [[ -s $state_dir/outside ]]; then rm -rf "$(<"$state_dir/outside")" "$state_dir/outside"; fi
}
