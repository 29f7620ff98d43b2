"""The store's tables, as the SQL that takes a file from each format version to the next."""

APPLICATION_ID = int.from_bytes(b"cprd")

_VERSION_1 = f"""
PRAGMA application_id = {APPLICATION_ID};

CREATE TABLE state (revision INTEGER NOT NULL, erasures INTEGER NOT NULL, scrubbed INTEGER NOT NULL);
INSERT INTO state VALUES (0, 0, 0);

CREATE TABLE datasets (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, measure TEXT NOT NULL, unit TEXT NOT NULL,
    interval INTEGER NOT NULL, phase INTEGER NOT NULL, timezone TEXT);
CREATE TABLE sensors (
    id INTEGER PRIMARY KEY, dataset INTEGER NOT NULL, name TEXT NOT NULL, latitude REAL, longitude REAL,
    UNIQUE (dataset, name));

-- Readings from files: float32 from `first` to `last`, NaN where missing.
CREATE TABLE blocks (
    dataset INTEGER NOT NULL, period INTEGER NOT NULL, sensor INTEGER NOT NULL,
    first INTEGER NOT NULL, last INTEGER NOT NULL, readings INTEGER NOT NULL, data BLOB NOT NULL,
    UNIQUE (dataset, period, sensor));
CREATE INDEX block_extents ON blocks (dataset, first, last, sensor, readings);

-- Readings that arrive a few at a time: from a roadside unit, or (no device) derived from GPS points.
CREATE TABLE singles (
    dataset INTEGER NOT NULL, time INTEGER NOT NULL, sensor INTEGER NOT NULL, value REAL NOT NULL,
    device INTEGER, PRIMARY KEY (dataset, time, sensor)) WITHOUT ROWID;

CREATE TABLE devices (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, kind TEXT NOT NULL, dataset INTEGER NOT NULL,
    token_hash BLOB UNIQUE, removed INTEGER NOT NULL DEFAULT 0, latest INTEGER);
CREATE TABLE device_sensors (
    device INTEGER NOT NULL, sensor INTEGER NOT NULL, PRIMARY KEY (device, sensor)) WITHOUT ROWID;

-- A fleet is identified by its dataset of speeds; `counts` is its dataset of vehicle counts.
CREATE TABLE fleets (
    dataset INTEGER PRIMARY KEY, counts INTEGER NOT NULL UNIQUE,
    resolution INTEGER NOT NULL, fewest_vehicles INTEGER NOT NULL);
CREATE TABLE points (
    device INTEGER NOT NULL, time INTEGER NOT NULL, fleet INTEGER NOT NULL, slot INTEGER NOT NULL,
    cell TEXT NOT NULL, latitude REAL NOT NULL, longitude REAL NOT NULL, reported REAL, speed REAL,
    PRIMARY KEY (device, time)) WITHOUT ROWID;
CREATE INDEX point_cells ON points (fleet, slot, cell, speed)
"""

_VERSION_2 = """
-- Both tables are keyed by dataset name, so that they outlive the dataset. See generations.py.
CREATE TABLE day_generations (
    dataset TEXT NOT NULL, day INTEGER NOT NULL, generation INTEGER NOT NULL,
    PRIMARY KEY (dataset, day)) WITHOUT ROWID;
CREATE TABLE erased_ranges (
    dataset TEXT NOT NULL, day INTEGER NOT NULL, sensor INTEGER NOT NULL, min_revision INTEGER NOT NULL,
    first INTEGER NOT NULL, last INTEGER NOT NULL,
    PRIMARY KEY (dataset, day, sensor, min_revision, first, last)) WITHOUT ROWID;
CREATE INDEX erased_sensors ON erased_ranges (sensor);

-- Nothing identifies a deleted sensor, so any sensor that is created later may be the same one.
ALTER TABLE sensors ADD COLUMN created_revision INTEGER NOT NULL DEFAULT 0;
CREATE TRIGGER anonymize_erased_ranges AFTER DELETE ON sensors BEGIN
    UPDATE OR REPLACE erased_ranges SET sensor = 0, min_revision = (SELECT revision FROM state) WHERE sensor = old.id;
END;

-- A fleet's private copy of the local day [start, end), by privacy parameters. `data` is NULL until it is drawn.
CREATE TABLE released_days (
    fleet INTEGER NOT NULL, start INTEGER NOT NULL, end INTEGER NOT NULL, parameters TEXT NOT NULL,
    release TEXT NOT NULL, data BLOB, PRIMARY KEY (fleet, start, parameters));
CREATE TRIGGER delete_released_days AFTER DELETE ON fleets BEGIN
    DELETE FROM released_days WHERE fleet = old.dataset;
END;
"""

# MIGRATIONS[n] takes a file from version n to n + 1. An empty file has version 0.
MIGRATIONS = (_VERSION_1, _VERSION_2)
FORMAT_VERSION = len(MIGRATIONS)
