-- The inbox, version 1. Its schema must exist.

CREATE TABLE "consignor"."inbox" (
    expires_at     timestamptz NOT NULL,
    consumer_group text COLLATE "C" NOT NULL,
    topic          text COLLATE "C" NOT NULL,
    -- The message id, or a SHA-256 of one that is too long for the index or was made up from a position.
    id             bytea NOT NULL,
    PRIMARY KEY (id, consumer_group, topic)
);

CREATE INDEX ON "consignor"."inbox" (expires_at);

COMMENT ON TABLE "consignor"."inbox" IS 'Consignor inbox, version 1';
