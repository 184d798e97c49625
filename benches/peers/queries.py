"""The queries, by group. Each gives one row of integers, which all engines must agree on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Query:
    sql: str
    # For DuckDB: the same answer, written so that few pairs are formed.
    rewrite: str | None = None
    memory_mb: int | None = None


def lookup(key: str, join: str = "JOIN", where: str = "") -> Query:
    other = "serial" if key.endswith("serial") else "device"
    totals = "count(*) AS n, sum(r.level) AS a, sum(d.battery) AS b"
    return Query(f"SELECT {totals} FROM readings r {join} devices d ON r.{key} = d.{other} {where}")


def spilled(key: str) -> Query:
    return Query(lookup(key).sql.replace(" FROM", ", sum(length(d.serial)) AS c FROM"), memory_mb=128)


def counts(end: str) -> str:
    return f"(SELECT {end} AS device, count(*) AS n, sum(size) AS size FROM messages GROUP BY ALL)"


FAULTS_RESETS = "FROM faults f JOIN resets r ON f.device = r.device"
ALERTS_REPAIRS = "FROM alerts a JOIN repairs r ON a.device = r.device"

GROUPS: dict[str, dict[str, Query]] = {
    "skewed": {
        "hot_key": lookup("hot_device"),
        "zipf": lookup("zipf_device"),
        "zipf_strings": lookup("zipf_serial"),
        "null_keys_left": lookup("sparse_device", "LEFT JOIN"),
        "hot_key_full": lookup("hot_device", "FULL JOIN"),
        "hot_key_anti": Query("""SELECT count(*) AS n, sum(battery) AS a FROM devices d
            WHERE NOT EXISTS (SELECT 1 FROM readings r WHERE r.hot_device = d.device)"""),
        "both_sides": Query(f"SELECT count(*) AS n, sum(f.time * r.time) AS a {FAULTS_RESETS}"),
        "both_sides_semi": Query("""SELECT count(*) AS n, sum(time) AS a FROM faults f
            WHERE EXISTS (SELECT 1 FROM resets r WHERE r.device = f.device)"""),
    },
    "even": {
        "uniform": lookup("even_device"),
        "small_lookup": Query("""SELECT count(*) AS n, sum(level + length(name)) AS a
            FROM readings r JOIN models m ON r.model = m.model"""),
        "few_after_filter": lookup("even_device", where="WHERE d.batch LIKE '%2718'"),
        "large_build": Query("""SELECT count(*) AS n, sum(a.severity * n.copies) AS a
            FROM notices n JOIN alerts a ON n.alert * 7919 = a.alert * 7919"""),
    },
    "folded": {
        "relays": Query(
            "SELECT count(*), sum(a.size), sum(b.size) FROM messages a JOIN messages b ON a.receiver = b.sender",
            f"""SELECT sum(a.n * b.n), sum(a.size * b.n), sum(b.size * a.n)
                FROM {counts("receiver")} a JOIN {counts("sender")} b USING (device)"""),
        "double_relays": Query(
            """SELECT count(*), sum(b.size) FROM messages a JOIN messages b ON a.receiver = b.sender
               JOIN messages c ON b.receiver = c.sender""",
            f"""SELECT sum(a.n * c.n), sum(a.n * c.n * b.size) FROM messages b
                JOIN {counts("receiver")} a ON a.device = b.sender JOIN {counts("sender")} c ON c.device = b.receiver"""),
        "kinds_by_parts": Query(
            f"SELECT count(*), min(n), max(t) FROM (SELECT count(*) n, sum(r.minutes) t {ALERTS_REPAIRS} GROUP BY kind, part)",
            """SELECT count(*), min(n), max(t) FROM (SELECT sum(r.n) n, sum(r.t) t FROM alerts JOIN
               (SELECT device, part, count(*) n, sum(minutes) t FROM repairs GROUP BY ALL) r USING (device) GROUP BY kind, part)"""),
        "distinct_sites": Query(
            f"SELECT count(DISTINCT a.site), max(r.minutes) {ALERTS_REPAIRS}",
            """SELECT count(DISTINCT site), max(most) FROM alerts
               JOIN (SELECT device, max(minutes) most FROM repairs GROUP BY ALL) USING (device)"""),
    },
    "searched": {
        "tariff_in_force": Query(
            """SELECT count(*), sum(severity * price) FROM alerts a
               JOIN tariffs t ON a.zone = t.zone AND a.time >= t.starts AND a.time < t.ends""",
            "SELECT count(*), sum(severity * price) FROM alerts a ASOF JOIN tariffs t ON a.zone = t.zone AND a.time >= t.starts"),
        "repaired_soon": Query(
            f"SELECT count(*), sum(minutes) {ALERTS_REPAIRS} AND r.time > a.time AND r.time <= a.time + 7200",
            """SELECT count(*), sum(minutes) FROM alerts a JOIN (FROM repairs, range(2) t(back)) r
               ON a.device = r.device AND a.time // 7200 = r.time // 7200 - back AND r.time > a.time AND r.time <= a.time + 7200"""),
        "mac_or_sim": Query(
            "SELECT count(*), sum(signal * grade) FROM sightings s JOIN active d ON s.mac = d.mac OR s.sim = d.sim",
            """SELECT count(*), sum(x) FROM (SELECT signal * grade x FROM sightings JOIN active USING (mac) UNION ALL
               SELECT signal * grade FROM sightings s JOIN active d ON s.sim = d.sim AND s.mac <> d.mac)"""),
    },
    "ordered": {
        "coarse_key_first": Query(
            """SELECT count(*), sum(severity * grade + town) FROM active d JOIN sites s ON d.region = s.region
               JOIN alerts a ON a.device = d.device AND a.site = s.site""",
            """SELECT count(*), sum(severity * grade + town) FROM alerts a JOIN sites s USING (site)
               JOIN active d ON a.device = d.device AND d.region = s.region"""),
        "facts_first": Query(
            f"""SELECT count(*), sum(severity * minutes) {ALERTS_REPAIRS} JOIN sites x ON x.site = a.site
                JOIN sites y ON y.site = r.site AND y.town = x.town""",
            """WITH a AS MATERIALIZED (SELECT device, town, severity FROM alerts JOIN sites USING (site)),
               r AS MATERIALIZED (SELECT device, town, minutes FROM repairs JOIN sites USING (site))
               SELECT count(*), sum(severity * minutes) FROM a JOIN r USING (device, town)"""),
        "filter_last": Query(
            """SELECT count(*), sum(copies * grade) FROM notices n JOIN alerts a ON n.alert = a.alert
               JOIN active d ON a.device = d.device JOIN sites s ON a.site = s.site JOIN towns t ON s.town = t.town
               JOIN regions g ON t.region = g.region WHERE g.name LIKE '% 31'""",
            """SELECT count(*), sum(copies * grade) FROM regions JOIN towns USING (region) JOIN sites USING (town)
               JOIN alerts USING (site) JOIN active USING (device) JOIN notices USING (alert) WHERE name LIKE '% 31'"""),
    },
    "spilled": {
        "spilled_uniform": spilled("even_device"),
        "spilled_hot_key": spilled("hot_device"),
    },
    "costly": {
        "costly_after_hot_key": Query("""SELECT count(*) AS n, sum(ascii(md5(concat(d.batch, r.level)))) AS a
            FROM readings r JOIN devices d ON r.hot_device = d.device WHERE r.model < 250"""),
    },
}  # fmt: skip
