"""Message sizes and connection settings, the same on both ends of every hop."""

MIB = 1 << 20

# The largest message that a server accepts.
MAX_REQUEST_BYTES = 64 * MIB
# Replies are cut at this size. The rest of gRPC's default limit of 4 MiB is left for the fields around the arrays.
MAX_REPLY_BYTES = 3 * MIB

# A connection that has been quiet for the first of these times is pinged, and it is closed if the second passes with no
# answer. So a peer that vanished without closing its socket is noticed within 20 seconds.
QUIET_SECONDS, ANSWER_SECONDS = 10, 9

_KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 1000 * QUIET_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * ANSWER_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * ANSWER_SECONDS),  # its default of 60 seconds overrides the line above
    ("grpc.http2.max_pings_without_data", 0),
)

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # gRPC's default backoff grows to two minutes, which would hide a restarted service for that long.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    *_KEEPALIVE_OPTIONS,
    # Otherwise a new channel inherits the failed connection of an older one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
)

# Options for a DNS name with an address for each replica. gRPC resolves the name again whenever a connection ends.
BALANCING_OPTIONS = (
    ("grpc.service_config", '{"loadBalancingConfig": [{"round_robin": {}}]}'),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # gRPC's default is 30 seconds
)

SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # With gRPC's default, a second server on a busy port would silently take half of the connections.
    ("grpc.so_reuseport", 0),
    *_KEEPALIVE_OPTIONS,
    # A client that pings more often than this is disconnected.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000 * QUIET_SECONDS // 2),
)
