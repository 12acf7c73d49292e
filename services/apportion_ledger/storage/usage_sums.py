"""The SQL that adds allocations up. The query for usage and retention share it, so that they count alike."""

DAY_MS = 86_400_000
_FIGURES = "gpu", "cpu", "lost", "measured", "idle"
SUMS = ", ".join(f"coalesce(sum({it}), 0)" for it in _FIGURES)


def parts_in(source: str, since: str, until: str, now: str) -> str:
    """The part of each allocation that lies in a period, with the columns of `usage_days`. The arguments are SQL.

    An attempt counts from its start to its end, and the work that it lost counts at its end. `OFFSET 0` keeps Postgres
    from working out the length again for each figure.
    """
    return f"""
        SELECT since_ms, user_name, queue, coalesce(gpu_class, '') AS gpu_class,
               gpu * ran AS gpu, cpu * ran AS cpu, lost,
               CASE WHEN gpu_utilisation IS NOT NULL THEN gpu * ran END AS measured,
               gpu * ran * (1 - gpu_utilisation) AS idle
        FROM (
            SELECT {since} AS since_ms, user_name, queue, gpu_class, gpu_utilisation,
                   gpu_amount AS gpu, cpu_amount AS cpu,
                   greatest(least(end_ms, {until}) - greatest(coalesce(started_ms, end_ms), {since}), 0)::float8 AS ran,
                   CASE WHEN end_ms < {until} THEN lost_gpu_seconds * 1e6 END AS lost
            FROM {source}, LATERAL (SELECT coalesce(ended_ms, {now}) AS end_ms) it
            WHERE (ended_ms >= {since} OR ended_ms IS NULL AND {now} >= {since})
                AND coalesce(started_ms, end_ms) < {until}
            OFFSET 0
        ) amounts
    """


_EACH_DAY = f"gone, generate_series(coalesce(started_ms, ended_ms) / {DAY_MS}, ended_ms / {DAY_MS}) AS days (day)"
KEEP_DAILY_SUMS = f"""
    INSERT INTO usage_days
    SELECT since_ms, user_name, queue, gpu_class, {SUMS}
    FROM ({parts_in(_EACH_DAY, f"day * {DAY_MS}", f"(day + 1) * {DAY_MS}", "ended_ms")}) parts GROUP BY 1, 2, 3, 4
    ON CONFLICT (day_ms, user_name, queue, gpu_class)
    DO UPDATE SET {", ".join(f"{it} = usage_days.{it} + excluded.{it}" for it in _FIGURES)}
"""
"""A statement on the table `gone`, which has the allocations that are being deleted."""
