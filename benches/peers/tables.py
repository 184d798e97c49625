"""The data: a fleet of devices, of which a few make most of the readings, alerts and messages."""

YEAR = 365 * 24 * 3600


def tables(scale: float, seed: int) -> dict[str, str]:
    """The DataFusion query that gives each table."""
    devices, readings, sites = (round(rows * scale) for rows in (4e6, 20e6, 4e4))
    active = devices // 4

    def scatter(number: str) -> str:
        """Integer arithmetic wraps, so this spreads numbers over 62 bits."""
        product = f"(({number}) * 7046029254386353131)"
        return f"((({product} ^ ({product} >> 31)) * 5840696475078001361 >> 2) & {2**62 - 1})"

    def share(stream: int, power: float = 1) -> str:
        """A random number below 1 for row `i`. A higher power favours the small ones."""
        return f"pow({scatter(f'i + {(seed * 100 + stream) << 32}')} / {2**62}.0, {power})"

    def below(limit: int, stream: int, power: float = 1) -> str:
        return f"CAST({share(stream, power)} * {limit} AS BIGINT)"

    def numbered(rows: int, columns: str) -> str:
        return f"SELECT {columns} FROM range({rows}) t(i)"

    zipf = f"CAST(pow({devices}.0, {share(1, 1.5)}) AS BIGINT) - 1"
    ranks = f"""CASE WHEN {share(2)} < 0.9 THEN 1 ELSE {below(devices, 3)} END AS hot, {zipf} AS zipf,
        CASE WHEN {share(4)} >= 0.8 THEN {below(devices, 5)} END AS sparse, {below(devices, 6)} AS even,
        {below(1000, 7)} AS model, {below(100, 8)} AS level"""
    busy = {stream: scatter(below(active, stream, 3)) for stream in (20, 30, 40, 41)}
    period = YEAR * 4 // sites
    starts = numbered(sites * 4, f"i % 16 AS zone, i / 16 * {period} + {below(period // 2, 50)} AS starts")
    return {
        "models": numbered(1000, "i AS model, 'model ' || i AS name"),
        "regions": numbered(150, "i AS region, 'region ' || i AS name"),
        "towns": numbered(3000, f"i AS town, {below(150, 10, 2)} AS region"),
        "sites": numbered(sites, f"i AS site, {below(3000, 11)} AS town, {below(150, 12, 3)} AS region"),
        "devices": numbered(devices, f"""{scatter("i")} AS device, 'serial ' || {scatter("i")} AS serial,
            {below(1000, 13)} AS battery, 'batch ' || {below(3000, 14)} AS batch"""),
        "readings": f"""SELECT {scatter("hot")} AS hot_device, {scatter("zipf")} AS zipf_device,
            'serial ' || {scatter("zipf")} AS zipf_serial, {scatter("sparse")} AS sparse_device,
            {scatter("even")} AS even_device, model, level FROM ({numbered(readings, ranks)})""",
        "active": numbered(active, f"""{scatter("i")} AS device, {below(150, 15, 3)} AS region,
            {below(7, 16)} AS grade, 'mac ' || i AS mac, 'sim ' || i AS sim"""),
        "alerts": numbered(readings // 4, f"""i AS alert, {busy[20]} AS device, {below(sites, 21)} AS site,
            {below(YEAR, 22)} AS time, {below(400, 23)} AS severity, 'kind ' || {below(6, 24)} AS kind,
            {below(16, 25, 3)} AS zone"""),
        "repairs": numbered(active, f"""{busy[30]} AS device, {below(sites, 31)} AS site, {below(YEAR, 32)} AS time,
            {below(90, 33)} AS minutes, 'part ' || {below(10, 34)} AS part"""),
        "messages": numbered(devices, f"{busy[40]} AS sender, {busy[41]} AS receiver, {below(200, 42)} AS size"),
        "notices": numbered(readings // 2, f"{below(readings // 4, 43)} AS alert, {below(5, 44)} AS copies"),
        "tariffs": f"""SELECT zone, starts, lead(starts, 1, {YEAR}) OVER (PARTITION BY zone ORDER BY starts) AS ends,
            starts % 97 AS price FROM ({starts}) ORDER BY {scatter("starts * 16 + zone")}""",
        "sightings": numbered(active // 4, f"""'mac ' || {below(devices, 60)} AS mac, 'sim ' || {below(devices, 61)} AS sim,
            {below(50, 62)} AS signal"""),
        "faults": numbered(active, f"""{scatter(f"CASE WHEN i % 125 = 0 THEN 1 ELSE {below(devices, 70)} END")} AS device,
            {below(100_000, 71)} AS time"""),
        "resets": numbered(active * 2, f"""{scatter(f"CASE WHEN i % 250 = 0 THEN 1 ELSE {below(devices, 72)} END")} AS device,
            {below(100_000, 73)} AS time"""),
    }  # fmt: skip
