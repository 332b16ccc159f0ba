import json
import logging
import time

from kvrelay.logs import Formatter


def test_a_line_has_the_local_time_to_the_millisecond_when_the_clocks_change(monkeypatch):
    def time_of(created, msecs):
        record = logging.makeLogRecord({"created": created + msecs / 1000, "msecs": msecs})
        return json.loads(formatter.format(record))["time"]

    formatter, change = Formatter("gateway", "json"), 1_774_746_000
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        times = [time_of(change - 1, 7), time_of(change - 1, 999), time_of(change, 0)]
    time.tzset()
    assert times == [
        "2026-03-29T01:59:59.007+01:00",
        "2026-03-29T01:59:59.999+01:00",
        "2026-03-29T03:00:00.000+02:00",
    ]
