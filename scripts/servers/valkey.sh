# shellcheck shell=bash
# Valkey uses the shared functions in redis.sh.

valkey_install() { redis_common_install valkey-server 9.1.0; }
valkey_start() { redis_common_start; }
valkey_is_ready() { redis_common_is_ready; }
valkey_print_env() { redis_common_print_env VALKEY; }
