-- The outbox, version 1. Its schema must exist.

CREATE TABLE "consignor"."outbox" (
    seq        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT statement_timestamp(),
    -- Whether the topic declares an ordering key, which decides how a broker creates it.
    keyed      boolean NOT NULL DEFAULT false,
    topic      text NOT NULL,
    id         text NOT NULL DEFAULT gen_random_uuid()::text CHECK (id <> ''),
    key        bytea,
    -- Names and values in turn, each after its length as by int4send. A length of -1 is a null value.
    headers    bytea NOT NULL DEFAULT '',
    -- Null is a tombstone.
    payload    bytea,
    -- Why the row cannot be sent. Setting this to null releases it.
    parked     text
) WITH (
    -- Every row is soon deleted, so vacuum by their number, whatever the backlog.
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 10000
);

CREATE INDEX ON "consignor"."outbox" (seq) WHERE parked IS NOT NULL;

-- A keyed row draws its number again during COMMIT, so that a key's rows are numbered in the order of their
-- commits and not of their inserts. This takes no lock, so writers neither wait nor deadlock.
CREATE OR REPLACE FUNCTION "consignor"."outbox_order"() RETURNS trigger
LANGUAGE plpgsql SET enable_seqscan = off AS $consignor$
BEGIN
    UPDATE "consignor"."outbox" SET seq = DEFAULT WHERE ctid = NEW.ctid;
    RETURN NULL;
END
$consignor$;

CREATE CONSTRAINT TRIGGER commit_order AFTER INSERT ON "consignor"."outbox"
DEFERRABLE INITIALLY DEFERRED FOR EACH ROW
WHEN (NEW.key IS NOT NULL AND current_setting('consignor.commit_follows', true) IS DISTINCT FROM 'on')
EXECUTE FUNCTION "consignor"."outbox_order"();

COMMENT ON TABLE "consignor"."outbox" IS 'Consignor outbox, version 1';
