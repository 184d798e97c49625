-- Pairs of flights by one plane. The busiest planes flew over 500 times, so their keys explode.
SELECT a.carrier, count(*) AS pairs, sum(b.distance) AS miles
FROM flights a JOIN flights b ON a.tailnum = b.tailnum
WHERE a.month <= 3
GROUP BY a.carrier ORDER BY pairs DESC;

-- Three airports hold all the keys: each late flight against its airport's hours of fog.
SELECT count(*) AS pairs, round(avg(w.wind_speed), 2) AS wind
FROM flights f JOIN weather w ON f.origin = w.origin
WHERE f.dep_delay > 30 AND w.visib < 2;

-- For each flight in January, those on its route that were delayed ten hours longer.
SELECT a.dest, count(*) AS pairs
FROM flights a JOIN flights b ON a.origin = b.origin AND a.dest = b.dest AND b.dep_delay > a.dep_delay + 600
WHERE a.month = 1
GROUP BY a.dest ORDER BY pairs DESC, a.dest LIMIT 10;

-- January's flights to places that are also served in July: a semi join, hot on both sides.
SELECT count(*) AS flights
FROM flights a
WHERE a.month = 1 AND EXISTS (SELECT 1 FROM flights b WHERE b.dest = a.dest AND b.month = 7);

-- Winter flights by two old planes to one place. The join written first explodes; the last two shrink.
SELECT count(*) AS pairs, max(a.dep_delay - b.dep_delay) AS gap
FROM flights a JOIN flights b ON a.dest = b.dest
JOIN planes x ON a.tailnum = x.tailnum JOIN planes y ON b.tailnum = y.tailnum
WHERE a.month = 1 AND b.month = 2 AND x.year < 1980 AND y.year < 1980;

-- A star: every flight with its plane, if known, and the weather of its hour.
SELECT p.manufacturer, count(*) AS flights, round(avg(w.temp), 2) AS temperature
FROM flights f
LEFT JOIN planes p ON f.tailnum = p.tailnum
JOIN weather w ON f.origin = w.origin AND f.month = w.month AND f.day = w.day AND f.hour = w.hour
GROUP BY p.manufacturer ORDER BY flights DESC, p.manufacturer LIMIT 10;
