# shellcheck shell=bash disable=SC2154 # scripts/brokers defines $install_dir and $state_dir.
# KRaft, from a Kafka distribution on PATH or else from its jars on Maven Central: `kafka` is one node,
# and `kafka-1` to `kafka-3` are a cluster.

readonly KAFKA_VERSION=4.4.0

kafka_install() {
    require_program java "install a Java runtime, version 17 or later (Debian: default-jre-headless)"
    local libs
    if ! libs=$(kafka_find_libs_on_path); then
        local dir=$install_dir/kafka-$KAFKA_VERSION
        [[ -e $dir/.installed ]] || require_program mvn "install Apache Maven (Debian and Homebrew: maven)"
        install_once "$dir" kafka_fetch_jars "$dir"
        libs=$dir/libs
    fi
    echo "$libs/*" >"$state_dir/classpath"
}

# Only Kafka 4 is known to accept the configuration below.
kafka_find_libs_on_path() {
    local script libs
    script=$(command -v kafka-server-start.sh) || return
    libs=$(dirname "$(realpath "$script")")/../libs
    compgen -G "$libs/kafka_2.13-4.*.jar" >/dev/null && echo "$libs"
}

kafka_fetch_jars() {
    mkdir -p "$1"
    cat >"$1/pom.xml" <<EOF
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>consignor</groupId><artifactId>kafka-jars</artifactId><version>0</version>
  <dependencies>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>$KAFKA_VERSION</version></dependency>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka-tools</artifactId><version>$KAFKA_VERSION</version></dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
  </dependencies>
</project>
EOF
    mvn --batch-mode --file "$1/pom.xml" dependency:copy-dependencies -DoutputDirectory=libs
}

kafka_is_clustered() {
    [[ $state_dir == */kafka-[123] ]]
}

# Every node needs all controller ports, so the first node to start reserves them.
kafka_print_voters() {
    local state_dir=$server_set_dir/kafka-quorum node
    for node in 1 2 3; do
        [[ -s $state_dir/$node.port ]] || reserve_port "$node"
        echo "$node@127.0.0.1:$(get_port "$node")"
    done
}

kafka_print_config() {
    local node=1 replication_factor=1 roles=broker,controller voters controller listeners advertised
    if kafka_is_clustered; then
        mkdir -p "$server_set_dir/kafka-quorum"
        node=${state_dir##*-} replication_factor=3
        voters=$(run_with_lock "$server_set_dir/kafka-quorum.lock" kafka_print_voters | paste -sd , -)
        controller=$(<"$server_set_dir/kafka-quorum/$node.port")
    else
        reserve_port controller
        controller=$(get_port controller) voters=1@127.0.0.1:$controller
    fi
    reserve_port client
    listeners=PLAINTEXT://127.0.0.1:$(get_port client) advertised=$listeners
    if is_chaos_mode; then
        reserve_port proxied
        reserve_port advertised
        listeners+=,PROXIED://127.0.0.1:$(get_port proxied) advertised+=,PROXIED://127.0.0.1:$(get_port advertised)
        # A cluster is durable through replication, but a single node must flush each message.
        kafka_is_clustered || echo log.flush.interval.messages=1
    fi
    if kafka_has_separate_controller; then
        roles=broker voters=0@127.0.0.1:$controller
    else
        listeners+=,CONTROLLER://127.0.0.1:$controller
    fi
    cat <<EOF
process.roles=$roles
node.id=$node
controller.quorum.voters=$voters
listeners=$listeners
advertised.listeners=$advertised
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT
controller.listener.names=CONTROLLER
log.dirs=$state_dir/data
auto.create.topics.enable=false

min.insync.replicas=$((replication_factor / 2 + 1))
offsets.topic.replication.factor=$replication_factor
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=$replication_factor
transaction.state.log.min.isr=$((replication_factor / 2 + 1))
transaction.state.log.num.partitions=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1

# Short delays for the first rebalance, crash detection and segment deletion keep the tests fast.
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
transaction.abort.timed.out.transaction.cleanup.interval.ms=1000
log.segment.delete.delay.ms=1000
EOF
    # The consumer protocol gets a short session timeout, as Consignor requests under the classic protocol, and a
    # restarted node soon regains the leadership of its partitions.
    is_chaos_mode || return 0
    cat <<EOF
group.consumer.session.timeout.ms=10000
group.consumer.min.session.timeout.ms=10000
group.consumer.heartbeat.interval.ms=500
group.consumer.min.heartbeat.interval.ms=500
leader.imbalance.check.interval.seconds=10
EOF
}

# A node that restarts before its controller has fenced it resumes as a transaction coordinator, and Kafka 4.4.0 can
# then partially commit a transaction (docs/brokers/kafka.md). In chaos mode a restart therefore waits for the
# fencing, and a single broker has a separate controller process that survives it.
kafka_has_separate_controller() {
    is_chaos_mode && ! kafka_is_clustered
}

kafka_run_for_controller() {
    local state_dir=$state_dir/controller
    "$@"
}

kafka_print_controller_config() {
    cat <<EOF
process.roles=controller
node.id=0
controller.quorum.voters=0@127.0.0.1:$(get_port controller)
listeners=CONTROLLER://127.0.0.1:$(get_port controller)
controller.listener.names=CONTROLLER
log.dirs=$state_dir/controller/data
EOF
}

# kafka_launch CLASSPATH: starts a node with $state_dir/server.properties.
kafka_launch() {
    local config=$state_dir/server.properties java=(java -Xms256m -Xmx1g -cp "$1")
    # A server that is killed every minute gains nothing from the optimizing compiler.
    if is_chaos_mode; then java+=(-XX:TieredStopAtLevel=1 -XX:+UseSerialGC); fi
    # A cluster id is any 16 bytes in base64. A fixed id saves starting a JVM to generate one.
    [[ -e $state_dir/data/meta.properties ]] ||
        "${java[@]}" kafka.tools.StorageTool format -t Y29uc2lnbm9yLWxvY2FsIQ -c "$config" \
            >"$state_dir/log" 2>&1 </dev/null || exit_with_log "could not format the storage" "$state_dir/log"
    launch_process "${java[@]}" kafka.Kafka "$config"
}

kafka_start() {
    local classpath
    classpath=$(<"$state_dir/classpath")
    [[ $action == restart ]] || kafka_stop
    kafka_print_config >"$state_dir/server.properties"
    if kafka_run_for_controller is_running; then
        # The controller fences the broker after broker.session.timeout.ms, 9 s.
        sleep 9
    elif [[ $action == restart ]] && is_chaos_mode && kafka_is_clustered; then
        # If the node was the active controller, its session timeout restarts after an election.
        sleep 15
    elif kafka_has_separate_controller; then
        [[ $action == restart ]] || rm -rf "$state_dir/controller"
        mkdir -p "$state_dir/controller"
        kafka_print_controller_config >"$state_dir/controller/server.properties"
        kafka_run_for_controller kafka_launch "$classpath"
    fi
    kafka_launch "$classpath"
}

kafka_stop() {
    [[ $action != restart ]] || return 0
    kafka_run_for_controller signal_and_wait KILL ||
        exit_with_error "the controller did not exit within $STOP_TIMEOUT_SECONDS s of SIGKILL"
    [[ $action != down ]] || rm -rf "$state_dir/controller/data"
}

# The port opens before the broker is ready, so this sends ApiVersions v0 and waits for the response.
kafka_is_ready() (
    exec 3<>"/dev/tcp/127.0.0.1/$(get_port client)" || return
    printf '\x00\x00\x00\x0a\x00\x12\x00\x00\x00\x00\x00\x01\xff\xff' >&3
    read -r -t 2 -d '' _ <&3
)

kafka_print_env() {
    print_export CONSIGNOR_KAFKA_URL "kafka://127.0.0.1:$(get_port client)"
    print_export CONSIGNOR_KAFKA_CLASSPATH "$(<"$state_dir/classpath")"
    # A proxy must listen on CONSIGNOR_KAFKA_ADVERTISED, and forward to CONSIGNOR_KAFKA_PROXIED.
    if is_chaos_mode; then
        print_export CONSIGNOR_KAFKA_ADVERTISED "127.0.0.1:$(get_port advertised)"
        print_export CONSIGNOR_KAFKA_PROXIED "127.0.0.1:$(get_port proxied)"
    fi
}
