-- A year of New York departures, loaded through a continuous view. Run it from the repository's root.
CREATE TABLE flights (
    scheduled TIMESTAMP, carrier TEXT, flight INT, tailnum TEXT, origin TEXT, dest TEXT,
    dep_delay INT, arr_delay INT, air_time INT, distance INT
);

CREATE VIEW by_origin WITH (CONTINUOUS) AS
    SELECT origin, count(*) AS flights, round(avg(dep_delay), 1) AS avg_delay,
           max(arr_delay) AS worst_arrival, count(DISTINCT tailnum) AS planes
    FROM flights GROUP BY origin;

COPY flights FROM 'data/flights.parquet';

SELECT * FROM by_origin ORDER BY origin;
